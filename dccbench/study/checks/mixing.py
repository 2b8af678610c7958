"""Whether a model mixes what it should: each image's tokens, and nothing between images."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from dccbench.errors import InputError
from dccbench.models.custom.builder import UserCodeError
from dccbench.spec.model import BUNDLED_MIXERS, WIDTH, ModelSpec
from dccbench.study.checks.outputs import TOLERANCES, Tensors, Watched, differences, mixers_of

# Between batches of two sizes, since the kernels are picked by it.
_TOLERANCES_ACROSS_SIZES = {"cpu": 1e-2, "cuda": 1e-1}
_ROWS, _COLUMNS = 1, 2

# Picks rows or columns by their indices.
Choice = Callable[[Tensor], Tensor]

log = logging.getLogger(__name__)


def check_tokens(model: nn.Module, spec: ModelSpec) -> None:
    if mixers := mixers_of(model):
        tokens = min(math.prod(mixer.shape[:2]) for mixer in mixers)
    else:
        tokens = getattr(getattr(model, "patch_embed", None), "num_patches", 0)
    if tokens == 1 and spec.architecture != "no_mixer":
        problem = (
            f"{spec.name}'s last grid is one token at this image size, with nothing to mix. "
            "Set a smaller patch_size under [arguments]."
        )
        if spec.user_code:
            raise InputError(problem)
        log.warning("%s", problem)


def check_channels(watched: Watched, spec: ModelSpec, build: Callable[[ModelSpec], nn.Module]) -> None:
    """With as many rows as channels, a layer for (B, C, H, W) runs. Built wider, it is refused."""
    shapes = [mixer.shape for mixer in watched.mixers]
    if spec.user_code and not spec.user_code.layout and any(rows == width for rows, _, width in shapes):
        widths = spec.arguments.get(WIDTH, shapes[0][2])
        with suppress(UserCodeError):  # its arguments may suit one width alone
            build(spec.with_arguments({WIDTH: torch.tensor(widths).mul(2).tolist()}))


@torch.no_grad()
def check_mixing(watched: Watched, spec: ModelSpec) -> None:
    watched.model.eval()
    inputs = watched.noise(5)
    if _leaks(watched, inputs) or _differs_alone(watched, inputs):
        raise InputError(
            f"in {spec.name}, one image's output depends on the others in its batch, so no score would hold. "
            "Look for a missing batch_first=True, or a reshape, softmax, mean or FFT over dimension 0."
        )
    if spec.has_shared_backbone and spec.user_code and not (spec.user_code.layout or spec.stage_layouts):
        _check_layout(watched, inputs, spec)


@torch.no_grad()
def mixes_the_batch_in_training(watched: Watched) -> bool:
    watched.model.train()
    for module in watched.model.modules():
        if hasattr(module, "running_mean"):  # batch norm pools the batch by design
            module.training = False
    return _leaks(watched, watched.noise(5))


def _leaks(watched: Watched, inputs: Tensors) -> bool:
    """The middle image stays and its neighbours change, so a scan in either direction shows."""
    return _changes(watched, inputs, [0, 1, 2], [3, 1, 4], TOLERANCES[watched.device.type])


def _differs_alone(watched: Watched, inputs: Tensors) -> bool:
    """An output may also depend on the batch's size, or on its place. So does noise, which proves nothing."""
    if not _changes(watched, inputs, [1], [0, 1], _TOLERANCES_ACROSS_SIZES[watched.device.type]):
        return False
    return all(map(torch.equal, watched.outputs(inputs, seed=1), watched.outputs(inputs, seed=2)))


def _changes(
    watched: Watched, inputs: Tensors, first: list[int], second: list[int], tolerance: float
) -> bool:
    """Return whether image 1 has other outputs in the second batch than in the first."""

    def outputs(batch: list[int]) -> Tensors:
        return [output[batch.index(1)] for output in watched.outputs([each[batch] for each in inputs])]

    return bool(differences(lambda: outputs(first), lambda: outputs(second), tolerance).any())


def _check_layout(watched: Watched, inputs: Tensors, spec: ModelSpec) -> None:
    """Code for (B, C, H, W) or (B, N, C) often keeps the shape of (B, H, W, C), and mixes along one side."""
    if not all(output.isfinite().all() for output in watched.outputs(inputs)):
        return  # nothing can be told, and its run will fail for that cause
    assert spec.user_code
    names = [spec.stage_mixers[mixer.stage] if spec.stage_mixers else "" for mixer in watched.mixers]
    for name in sorted({*names} - {*BUNDLED_MIXERS.values()}):
        reaches = partial(_reaches, watched, inputs, [each == name for each in names])
        if not _mixes_along(reaches, _ROWS, inputs):
            problem = "never mixes the rows of tokens"
        elif _scans_down(reaches) and not _mixes_along(reaches, _COLUMNS, inputs):
            problem = "takes each column of tokens for a whole sequence"
        else:
            continue
        raise InputError(
            f"{spec.user_code.at(name).name or spec.user_code.name} {problem}. It is given (B, H, W, C). "
            'In a model file, state mixer_layout = "nchw" if it takes (B, C, H, W), "nlc" if it takes '
            '(B, N, C), or "nhwc" if this is meant.'
        )


def _mixes_along(reaches: Callable[[int, Choice, Choice], bool], axis: int, inputs: Tensors) -> bool:
    """Any two rows differ in some bit of their index, so these halves part every pair, both ways round."""

    def half(bit: int, side: int) -> Choice:
        return lambda index: index >> bit & 1 == side

    bits = range((inputs[0].shape[axis] - 1).bit_length())
    return any(reaches(axis, half(bit, side), half(bit, 1 - side)) for bit in bits for side in (0, 1))


def _scans_down(reaches: Callable[[int, Choice, Choice], bool]) -> bool:
    """A mean, softmax, FFT or scan over dimension 1 carries the top row to several. A shift does not."""
    return all(reaches(_ROWS, partial(torch.eq, other=0), partial(torch.eq, other=row)) for row in (1, 2))


def _reaches(
    watched: Watched, inputs: Tensors, asked: list[bool], axis: int, changed: Choice, seen: Choice
) -> bool:
    """Whether, in any mixer that is asked about, a change to some rows or columns shows in the seen ones."""
    places = [
        torch.arange(each.shape[axis], device=each.device).view(-1, *[1] * (3 - axis)) for each in inputs
    ]

    def outputs(image: int) -> Tensors:
        mixed = [each[image].where(changed(at), each[:1]) for each, at in zip(inputs, places, strict=True)]
        return [output * seen(at) for output, at in zip(watched.outputs(mixed), places, strict=True)]

    return bool(differences(partial(outputs, 0), partial(outputs, 1), 1e-6)[asked].any())
