"""Count a model's parameters and multiply-accumulates for one image, part by part."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor, nn

from dccbench.cost.formulas import DENSE
from dccbench.cost.fvcore_count import fvcore_macs
from dccbench.cost.watch import ModuleWork, work_by_module
from dccbench.errors import InputError, one_line
from dccbench.models.custom.builder import naming_the_line
from dccbench.models.registry import build_model
from dccbench.records.costs import PARTS, ModelCost, Part
from dccbench.records.formats import Cost
from dccbench.runtime.hardware import autocast, choose_device, choose_precision
from dccbench.spec.model import ModelSpec
from dccbench.spec.user_code import UserCode

# The first pattern that matches a module's or parameter's dotted name gives its part.
_PART_PATTERNS: tuple[tuple[Part, str], ...] = (
    ("mixer", r"^blocks\.\d+\.mixer(\.|$)"),
    ("embedding", r"(^|\.)(patch_embed|pixel_embed|stem|pos_embed|cls_token)(\.|$)"),
    (
        "embedding",
        r"^(blocks|stages|layers|transformers)\.\d+\.(downsample|pool)(\.|$)|^(conv1|bn1|conv_stem)(\.|$)",
    ),
    ("embedding", r"^(pixel_pos|patch_pos|norm[12]_proj|proj)(\.|$)"),
    ("head", r"^(norm|fc_norm|head|fc|classifier)(\.|$)"),
    ("mixer", r"\.(mixer|attn|attn_in|attn_out|norm1|norm_in|norm_out|mlp_channels\.gate)(\.|$)"),
    ("mixer", r"\.(token_mixer|mlp_tokens|linear_tokens|conv_dw|xca|rnn_tokens)(\.|$)"),
    ("mixer", r"^blocks\.\d+\.(conv|proj|norm[12]_proj)(\.|$)"),
    ("mlp", r"\.(mlp\w*|norm2|norm_mlp\w*|norm)(\.|$)"),
)
# The share of a model's MACs beyond which its mixers' elementwise work is shown beside them.
_NOTABLE_SHARE = 0.03

log = logging.getLogger(__name__)


def profile_model(spec: ModelSpec, image_size: int, num_classes: int) -> ModelCost:
    model = build_model(spec, num_classes=num_classes, img_size=image_size)
    # A user's code may run only on a GPU, and there only in half precision.
    device = torch.device(choose_device(None) if spec.user_code else "cpu")
    with autocast(choose_precision("auto" if device.type == "cuda" else "fp32", device), device):
        parts = count_parts(model.to(device), spec.name, image_size, spec.user_code)
        of_fvcore = fvcore_macs(model, _image_for(model, image_size))
    warn_of_caveats(spec.name, total := add_up(parts))
    return ModelCost(
        model=spec.name,
        **total.model_dump(),
        fvcore_macs=of_fvcore,
        image_size=image_size,
        num_classes=num_classes,
        parts=parts,
        spec=spec,
    )


def warn_of_caveats(name: str, cost: Cost) -> None:
    if cost.uncounted or cost.elementwise_ops:
        log.warning(
            "%s's MAC count: %s. A module can set declared_macs (docs/costs.md).", name, cost.macs_note
        )


def count_parts(
    model: nn.Module, name: str, image_size: int, code: UserCode | None = None
) -> dict[Part, Cost]:
    """The model runs once, on its own device and under the caller's autocast, and is left as it was."""
    try:
        with naming_the_line(code):
            return count_on(model, _image_for(model, image_size))
    except InputError as error:
        raise InputError(f"model {name}: {error}") from error
    except Exception as error:
        raise InputError(f"model {name}: fails on one {image_size} px image: {one_line(error)}") from error


def _image_for(model: nn.Module, size: int) -> Tensor:
    """Not zeros, which would make a linear system singular."""
    image = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    return image.to(next(model.parameters(), image).device)


def count_on(module: nn.Module, one_input: Tensor, *, is_mixer: bool = False) -> dict[Part, Cost]:
    """For a whole model or, if `is_mixer`, a mixer alone."""

    def part_of(name: str) -> Part:
        return "mixer" if is_mixer else _part_of(name)

    by_module = work_by_module(module, one_input)
    params: Counter[Part] = Counter()
    for key, parameter in module.named_parameters():
        params[part_of(key)] += parameter.numel() * (2 if parameter.is_complex() else 1)
    work: dict[Part, list[ModuleWork]] = {part: [] for part in PARTS}
    for name, own in by_module.items():
        work[part_of(name)].append(own)
    notable = _NOTABLE_SHARE * cost_of(by_module.values()).macs
    return {
        part: cost_of(work[part], params[part], notable if part == "mixer" else math.inf) for part in PARTS
    }


def cost_of(work: Collection[ModuleWork], params: int = 0, notable_elementwise: float = math.inf) -> Cost:
    elementwise_ops = sum(own.elementwise_ops for own in work)
    declared = _total([own.declared_macs for own in work])
    return Cost(
        params=params,
        macs=sum(own.macs.total() for own in work) + (declared or 0),
        macs_without_fft=sum(own.macs[DENSE] for own in work) + (declared or 0),
        uncounted=tuple(sorted({name for own in work for name in own.uncounted})),
        declared_macs=declared,
        elementwise_ops=elementwise_ops if elementwise_ops > notable_elementwise else 0,
    )


def add_up(parts: dict[Part, Cost]) -> Cost:
    costs = parts.values()
    return Cost(
        params=sum(cost.params for cost in costs),
        macs=sum(cost.macs for cost in costs),
        macs_without_fft=sum(cost.macs_without_fft for cost in costs),
        uncounted=tuple(sorted({name for cost in costs for name in cost.uncounted})),
        declared_macs=_total([cost.declared_macs for cost in costs]),
        elementwise_ops=sum(cost.elementwise_ops for cost in costs),
    )


def _total(declared: list[int | None]) -> int | None:
    """A declared cost of 0 is still a declaration."""
    stated = [macs for macs in declared if macs is not None]
    return sum(stated) if stated else None


def _part_of(name: str) -> Part:
    return next((part for part, pattern in _PART_PATTERNS if re.search(pattern, name)), "other")
