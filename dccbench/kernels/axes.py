"""The back end with a small matrix for each axis, and a backward pass written out.

The product over H writes a spectrum as (B, K, C·H) real pairs. That order costs no copy, and lets the pairs
be read as complex numbers, whose products take half the passes. The backward pass keeps only x's spectrum.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dccbench.kernels.autocast import matmul_dtype, no_autocast
from dccbench.kernels.constant import Constant
from dccbench.kernels.matmul import dft_matrices

# A CPU takes the batch in chunks whose temporaries stay in cache. The size is not read from the machine,
# because it sets the order of the sum over images, and a run may resume on another.
CHUNK_ELEMENTS_PER_THREAD = 2**18


class AxesFilter(nn.Module):
    def __init__(self, grid: tuple[int, int]) -> None:
        super().__init__()
        height, width = grid
        along_width, back_along_width = dft_matrices(1, width)
        # As a grid of one column, H has a whole complex transform.
        cos, minus_sin = dft_matrices(height, 1)[0].chunk(2)
        from_real, from_imag = torch.stack([cos, minus_sin], -1), torch.stack([-minus_sin, cos], -1)
        along_height = torch.stack([from_real, from_imag], 1)
        conjugated = along_height * along_height.new_tensor([1, -1])
        # (2, 2K, W): the transform, and the transpose of its inverse.
        self.along_width = Constant(torch.stack([along_width, back_along_width.T]))
        # (2, 2H, 2H): from pairs in space to pairs in frequency, and to their conjugates.
        self.along_height = Constant(torch.stack([along_height, conjugated]).view(2, 2 * height, 2 * height))

    def forward(self, x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
        """Filter x (B, H, W, C) by weight (H, W//2+1, C, 2) times gain (B, C, 2)."""
        dtype = matmul_dtype(x)
        matrices = self.along_width.beside(x, dtype), self.along_height.beside(x, dtype)
        keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, gain))
        y: Tensor = _filter(x, weight, gain, *matrices, keep)[0]
        return y


@torch.library.custom_op("dccbench::axes_filter", mutates_args=())
def _filter(
    x: Tensor, weight: Tensor, gain: Tensor | None, along_width: Tensor, along_height: Tensor, keep: bool
) -> tuple[Tensor, Tensor]:
    """Return y, and the spectrum of x, which has no images unless `keep`."""
    y, kept = _filter_outputs(x, weight, gain, along_width, along_height, keep)
    (analysis, synthesis), (vertical, _) = along_width, along_height
    response = _as_spectrum(weight, along_width.dtype)
    with no_autocast(x):
        for images in _chunks(x):
            spectrum = _complex(_transform(x[images], analysis, vertical, kept[images] if keep else None))
            spectrum = spectrum * response if keep else spectrum.mul_(response)
            if gain is not None:
                spectrum *= _spread(gain[images], spectrum)
            _transform_back(spectrum, synthesis, vertical, y[images])
    return y, kept


@torch.library.custom_op("dccbench::axes_filter_backward", mutates_args=())
def _gradients(
    dy: Tensor, weight: Tensor, gain: Tensor | None, along_width: Tensor, along_height: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the gain. The last is empty if there is no gain."""
    dx, d_weight, d_gain = _gradient_outputs(dy, weight, gain)
    # Gradients are held as their conjugates. The matrix gives those for free, and no factor then needs one.
    (analysis, synthesis), (_, vertical) = along_width, along_height
    response = _as_spectrum(weight, along_width.dtype)
    height, columns, channels, _ = weight.shape
    chunks = _chunks(dy)
    # One running sum for each place in a chunk, so that the sum over images is taken only once.
    d_response = response.new_zeros(chunks[0].stop if chunks else 0, *response.shape)
    with no_autocast(dy):
        for images in chunks:
            spectrum, d_spectrum = (
                _complex(kept[images]),
                _complex(_transform(dy[images], synthesis, vertical)),
            )
            running = d_response[: len(spectrum)]
            if gain is None:
                running.addcmul_(d_spectrum, spectrum)
            else:
                gains, d_product = _spread(gain[images], spectrum), d_spectrum * spectrum
                running.addcmul_(d_product, gains)
                by_row = d_product.mul_(response).sum(1)
                d_gain[images] = _conjugate_pairs(by_row.view(-1, channels, height).sum(2))
                d_spectrum *= gains
            _transform_back(d_spectrum.mul_(response), analysis, vertical, dx[images])
    d_weight.copy_(_conjugate_pairs(d_response.sum(0).view(columns, channels, height).permute(2, 0, 1)))
    return dx, d_weight, d_gain


@_filter.register_fake
def _filter_outputs(
    x: Tensor, weight: Tensor, gain: Tensor | None, along_width: Tensor, along_height: Tensor, keep: bool
) -> tuple[Tensor, Tensor]:
    height, columns, channels, _ = weight.shape
    kept = along_width.new_empty(x.shape[0] if keep else 0, columns, channels * height, 2)
    return x.new_empty(x.shape), kept


@_gradients.register_fake
def _gradient_outputs(
    dy: Tensor, weight: Tensor, gain: Tensor | None, *_: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    d_gain = weight.new_empty(0) if gain is None else gain.new_empty(gain.shape)
    return dy.new_empty(dy.shape), weight.new_empty(weight.shape), d_gain


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:5], output[1])
    # Otherwise autograd would fill a gradient for the kept spectrum with zeros.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 6
    weight, gain, *rest = ctx.saved_tensors
    dx, d_weight, d_gain = _gradients(dy, weight, gain, *rest)
    return dx, d_weight, None if gain is None else d_gain, None, None, None


_filter.register_autograd(_backward, setup_context=_save)


def _chunks(x: Tensor) -> list[slice]:
    batch, elements = len(x), CHUNK_ELEMENTS_PER_THREAD * torch.get_num_threads()
    size = max(1, elements // math.prod(x.shape[1:]) if x.is_cpu else batch)
    return [slice(start, min(start + size, batch)) for start in range(0, batch, size)]


def _transform(x: Tensor, along_width: Tensor, along_height: Tensor, out: Tensor | None = None) -> Tensor:
    """Map tokens (B, H, W, C) to pairs (B, K, C·H, 2)."""
    batch, height, _, channels = x.shape
    rows = torch.bmm(along_width.expand(batch * height, -1, -1), x.flatten(0, 1).to(along_width.dtype))
    columns = rows.view(batch, 2 * height, -1).mT
    out = None if out is None else out.view(columns.shape)
    pairs = torch.bmm(columns, along_height.expand(batch, -1, -1), out=out)
    return pairs.view(batch, -1, channels * height, 2)


def _transform_back(spectrum: Tensor, along_width: Tensor, along_height: Tensor, out: Tensor) -> None:
    """Apply the transpose of `_transform`."""
    batch, height, _, channels = out.shape
    columns = torch.view_as_real(spectrum).to(along_height.dtype).view(batch, -1, 2 * height)
    rows = torch.bmm(along_height.expand(batch, -1, -1), columns.mT).view(batch * height, -1, channels)
    matrix = along_width.T.expand(batch * height, -1, -1)
    if out.dtype == rows.dtype:
        torch.bmm(matrix, rows, out=out.flatten(0, 1))
    else:
        out.flatten(0, 1).copy_(torch.bmm(matrix, rows))


def _complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.to(torch.promote_types(pairs.dtype, torch.float32)))


def _conjugate_pairs(values: Tensor) -> Tensor:
    return torch.view_as_real(values.conj_physical())


def _as_spectrum(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Map pairs (H, K, C, 2) to complex (K, C·H), in fp32 or better."""
    pairs = weight.to(torch.promote_types(dtype, torch.float32)).permute(1, 2, 0, 3)
    values = pairs.new_empty(pairs.shape[:-1], dtype=pairs.dtype.to_complex())
    return torch.complex(pairs[..., 0], pairs[..., 1], out=values).flatten(1)


def _spread(gain: Tensor, spectrum: Tensor) -> Tensor:
    """Map pairs (B, C, 2) to complex (B, 1, C·H). A product that broadcast over H would not vectorise."""
    batch, channels, _ = gain.shape
    values = torch.complex(*gain.to(spectrum.dtype.to_real()).unbind(-1))
    return values[:, :, None].expand(-1, -1, spectrum.shape[-1] // channels).reshape(batch, 1, -1)
