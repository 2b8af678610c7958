"""Whether a model mixes what it should: each image's tokens, and nothing between images."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from dccbench.errors import InputError
from dccbench.models.backbone import MixerNet
from dccbench.models.mixers.own import check_shape
from dccbench.runtime.state import seed_everything
from dccbench.spec.model import ModelSpec

# Relative changes that rounding cannot explain: between batches of one size, and of two.
# A GPU may be in half precision, and picks its kernels by the batch's size.
_TOLERANCES = {"cpu": (1e-4, 1e-2), "cuda": (2e-2, 1e-1)}
# A change counts if it is this many times that between two calls on the same input.
_ABOVE_JITTER = 10

# What is watched, for a batch.
Outputs = Callable[[Tensor], list[Tensor]]
Call = Callable[[], list[Tensor]]

log = logging.getLogger(__name__)


def mixers_of(model: nn.Module) -> list[nn.Module]:
    blocks = model.blocks if isinstance(model, MixerNet) else ()
    return [block.mixer for block in blocks if isinstance(block.mixer, nn.Module)]


def noise(model: nn.Module, *shape: int) -> Tensor:
    return torch.randn(shape).to(next(model.parameters()).device)


def check_tokens(model: nn.Module, spec: ModelSpec) -> None:
    patches = getattr(model, "patch_embed", None)
    if getattr(patches, "num_patches", None) == 1 and spec.architecture != "no_mixer":
        problem = (
            f"{spec.name}'s patch is as large as the image, so its grid is one token, with nothing to mix. "
            "Set a smaller patch_size under [arguments]."
        )
        if spec.mixer:
            raise InputError(problem)
        log.warning("%s", problem)


@torch.no_grad()
def check_mixing(model: nn.Module, name: str, image_size: int) -> None:
    """Each mixer's own output is watched, since beside the residual a fault may be too small to see."""
    model.eval()
    if not mixers_of(model):
        _refuse_leaks(lambda images: [model(images)], noise(model, 5, 3, image_size, image_size), name)
        return
    assert isinstance(model, MixerNet)
    outputs = partial(_mixers_outputs, model)
    tokens = noise(model, 5, *model.patch_embed.grid_size, model.embed_dim)
    _refuse_leaks(outputs, tokens, name)
    if model.patch_embed.num_patches > 1 and not _mixes(outputs, tokens[:1], tokens[1:2]):
        log.warning(
            "%s mixes no tokens: each output depends on its own token alone. "
            "Tokens come as (B, H, W, C), so check which dimensions the mixer works on.",
            name,
        )
    for module in model.modules():
        module.training = not hasattr(module, "running_mean")  # batch norm pools the batch by design
    if _leaks(outputs, tokens):
        log.warning(
            "While %s trains, one image's output depends on the others in its batch. Unless that is meant, "
            "as in batch norm, look for an operation over dimension 0.",
            name,
        )


@torch.no_grad()
def mixers_agree(model: nn.Module, other: nn.Module) -> bool:
    assert isinstance(model, MixerNet)
    assert isinstance(other, MixerNet)
    tokens = noise(model, 1, *model.patch_embed.grid_size, model.embed_dim)
    first, second = (partial(_mixers_outputs, each.eval(), tokens) for each in (model, other))
    return not _differ(first, second, 0, _TOLERANCES[tokens.device.type][0])


def _mixers_outputs(model: MixerNet, tokens: Tensor) -> list[Tensor]:
    outputs = []

    def watch(mixer: nn.Module, given: tuple[Tensor], mixed: Tensor) -> None:
        check_shape(mixer, given[0], mixed)
        outputs.append(mixed.clone())

    with ExitStack() as hooks:
        for mixer in mixers_of(model):
            hooks.enter_context(mixer.register_forward_hook(watch))
        model.blocks(tokens)
    return outputs


def _refuse_leaks(outputs: Outputs, inputs: Tensor, name: str) -> None:
    if _leaks(outputs, inputs) or _differs_alone(outputs, inputs):
        raise InputError(
            f"in {name}, one image's output depends on the others in its batch, so no score would hold. "
            "Look for a missing batch_first=True, or a reshape, softmax, mean or FFT over dimension 0."
        )


def _leaks(outputs: Outputs, inputs: Tensor) -> bool:
    """The middle image stays and its neighbours change, so a scan in either direction shows."""
    return _changes(outputs, inputs[:3], inputs[[3, 1, 4]], 1, _TOLERANCES[inputs.device.type][0])


def _differs_alone(outputs: Outputs, inputs: Tensor) -> bool:
    """An output may also depend on the batch's size, or on its place. So does noise, which proves nothing."""
    differs = _changes(outputs, inputs[1:2], inputs[:2], -1, _TOLERANCES[inputs.device.type][1])
    return differs and all(map(torch.equal, outputs(inputs[:1]), outputs(inputs[:1])))


def _mixes(outputs: Outputs, image: Tensor, other: Tensor) -> bool:
    """Any two tokens differ in some bit of their index, so these halves part every pair, both ways round."""
    places = torch.arange(math.prod(image.shape[1:3]), device=image.device).view(image.shape[:3])
    halves = (places >> bit & 1 == side for bit in range(int(places.max()).bit_length()) for side in (0, 1))
    return any(_changes(outputs, image, image.where(kept[..., None], other), kept, 1e-6) for kept in halves)


def _changes(outputs: Outputs, first: Tensor, second: Tensor, where: int | Tensor, tolerance: float) -> bool:
    return _differ(partial(outputs, first), partial(outputs, second), where, tolerance)


def _differ(first: Call, second: Call, where: int | Tensor, tolerance: float) -> bool:
    """Whether any output, indexed by `where`, differs between two calls."""

    def watched(call: Call) -> list[Tensor]:
        seed_everything(0, 1, 0)
        return [output[where].double() for output in call()]

    def distances(call: Call) -> Tensor:
        pairs = zip(watched(call), expected, strict=True)
        return torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs])

    expected = watched(first)
    if not (changed := distances(second)).gt(tolerance).any():
        return False
    return bool((changed > (_ABOVE_JITTER * distances(first)).nan_to_num().clamp(min=tolerance)).any())
