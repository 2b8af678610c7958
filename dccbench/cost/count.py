"""Count a model's parameters and multiply-accumulates for one image, part by part."""

import copy
import re
from collections import Counter, defaultdict

import torch
from torch import Tensor, nn

from dccbench.cost.handlers import FFT, FILTER, analyse
from dccbench.cost.light_operations import is_light
from dccbench.errors import InputError, one_line
from dccbench.kernels.choice import FourierFilter
from dccbench.models.registry import build_model
from dccbench.records.costs import PARTS, ModelCost, Part
from dccbench.records.formats import Cost
from dccbench.spec.model import ModelSpec

# The first pattern that matches a module's or parameter's dotted name gives its part.
_PART_PATTERNS: tuple[tuple[Part, str], ...] = (
    ("embedding", r"(^|\.)(patch_embed|pixel_embed|stem|pos_embed|cls_token)(\.|$)"),
    (
        "embedding",
        r"^(stages|layers|transformers)\.\d+\.(downsample|pool)(\.|$)|^(conv1|bn1|conv_stem)(\.|$)",
    ),
    ("embedding", r"^(pixel_pos|patch_pos|norm[12]_proj|proj)(\.|$)"),
    ("head", r"^(norm|fc_norm|head|fc|classifier)(\.|$)"),
    ("mixer", r"\.(mixer|attn|attn_in|attn_out|norm1|norm_in|norm_out|mlp_channels\.gate)(\.|$)"),
    ("mixer", r"\.(token_mixer|mlp_tokens|linear_tokens|conv_dw|xca|rnn_tokens)(\.|$)"),
    ("mixer", r"^blocks\.\d+\.(conv|proj|norm[12]_proj)(\.|$)"),
    ("mlp", r"\.(mlp\w*|norm2|norm_mlp\w*|norm)(\.|$)"),
)


def profile_model(spec: ModelSpec, image_size: int, num_classes: int) -> ModelCost:
    model = build_model(spec, num_classes=num_classes, img_size=image_size)
    parts = _count_in_place(model, spec.name, image_size)
    return ModelCost(
        model=spec.name,
        **add_up(parts).model_dump(),
        image_size=image_size,
        num_classes=num_classes,
        parts=parts,
        spec=spec,
    )


def add_up(parts: dict[Part, Cost]) -> Cost:
    sums = ("params", "macs", "macs_without_fft")
    return Cost(**{key: sum(getattr(cost, key) for cost in parts.values()) for key in sums})


def count_parts(model: nn.Module, name: str, image_size: int) -> dict[Part, Cost]:
    """The model is left as it was: a copy is traced, on the CPU and in eval mode."""
    return _count_in_place(copy.deepcopy(model), name, image_size)


def _count_in_place(model: nn.Module, name: str, image_size: int) -> dict[Part, Cost]:
    traced = model.cpu().float().eval()
    try:
        by_module = macs_by_module(traced, torch.zeros(1, 3, image_size, image_size))
    except InputError as error:
        raise InputError(f"model {name}: {error}") from error
    except Exception as error:
        raise InputError(f"model {name}: fails on one {image_size} px image: {one_line(error)}") from error

    # fvcore's counts include a module's children.
    own: dict[str, Counter[str]] = {module: Counter(counts) for module, counts in by_module.items()}
    for module, counts in by_module.items():
        if module:
            own[module.rpartition(".")[0]].subtract(counts)
    macs: dict[Part, Counter[str]] = defaultdict(Counter)
    for module, counts in own.items():
        macs[_part_of(module)].update(counts)
    params: Counter[Part] = Counter()
    for key, parameter in traced.named_parameters():
        params[_part_of(key)] += parameter.numel() * (2 if parameter.is_complex() else 1)
    return {
        part: Cost(
            params=params[part],
            macs=round(macs[part].total()),
            macs_without_fft=round(macs[part].total() - macs[part][FFT] - macs[part][FILTER]),
        )
        for part in PARTS
    }


def macs_by_module(model: nn.Module, inputs: Tensor) -> dict[str, Counter[str]]:
    """The count belongs to the architecture, so every back end is first set to the FFT, for good."""
    for module in model.modules():
        if isinstance(module, FourierFilter):
            module.requested = "fft"
    by_module, uncounted = analyse(model, inputs)
    if unknown := sorted(op for op in uncounted if not is_light(op)):
        raise InputError(
            f"no MAC formula for {', '.join(unknown)}, so its cost would be too low. "
            "Write it with the operations listed in docs/costs.md."
        )
    return by_module


def _part_of(name: str) -> Part:
    return next((part for part, pattern in _PART_PATTERNS if re.search(pattern, name)), "other")
