"""Whether a model mixes what it should: each image's tokens, and nothing between images."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from dccbench.errors import InputError
from dccbench.spec.model import BUNDLED_MIXERS, ModelSpec
from dccbench.study.checks.outputs import TOLERANCES, Tensors, Watched, differences, mixers_of

# Between batches of two sizes, since the kernels are picked by it.
_TOLERANCES_ACROSS_SIZES = {"cpu": 1e-2, "cuda": 1e-1}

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


@torch.no_grad()
def check_mixing(watched: Watched, spec: ModelSpec) -> None:
    watched.model.eval()
    inputs = watched.noise(5)
    if _leaks(watched, inputs) or _differs_alone(watched, inputs):
        raise InputError(
            f"in {spec.name}, one image's output depends on the others in its batch, so no score would hold. "
            "Look for a missing batch_first=True, or a reshape, softmax, mean or FFT over dimension 0."
        )
    if spec.has_shared_backbone and spec.user_code and not spec.user_code.layout:
        _check_rows(watched, inputs, spec)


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


def _check_rows(watched: Watched, inputs: Tensors, spec: ModelSpec) -> None:
    """Code for (B, C, H, W) or (B, N, C) often keeps the shape of (B, H, W, C), and treats its rows apart."""
    if not all(output.isfinite().all() for output in watched.outputs(inputs)):
        return  # nothing can be told, and its run will fail for that cause
    names = [spec.stage_mixers[mixer.stage] if spec.stage_mixers else "" for mixer in watched.mixers]
    unmixed = {name for name in names if name not in BUNDLED_MIXERS.values()}
    for changed in _changes_from_other_rows(watched, inputs):
        if not (unmixed := unmixed - {name for name, mixes in zip(names, changed, strict=True) if mixes}):
            return
    assert spec.user_code
    raise InputError(
        f"{spec.user_code.at(min(unmixed)).name or spec.user_code.name} never mixes the rows of tokens. "
        'It is given (B, H, W, C). In a model file, state mixer_layout = "nchw" if it takes (B, C, H, W), '
        '"nlc" if it takes (B, N, C), or "nhwc" if this is meant.'
    )


def _changes_from_other_rows(watched: Watched, inputs: Tensors) -> Iterator[Tensor]:
    """Any two rows differ in some bit of their index, so these halves part every pair, both ways round."""
    rows = [torch.arange(each.shape[1], device=each.device).view(-1, 1, 1) for each in inputs]

    def outputs(kept: Tensors, other_image: int) -> Tensors:
        mixed = [each[:1].where(own, each[other_image]) for each, own in zip(inputs, kept, strict=True)]
        return [output * own for output, own in zip(watched.outputs(mixed), kept, strict=True)]

    for bit, side in product(range((len(rows[0]) - 1).bit_length()), (0, 1)):
        kept = [each >> bit & 1 == side for each in rows]
        yield differences(partial(outputs, kept, 0), partial(outputs, kept, 1), 1e-6)
