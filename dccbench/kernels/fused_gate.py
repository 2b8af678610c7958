"""DCCNet's gate on the Triton back end, as PyTorch operators: one launch forward, and three backward."""

from typing import Any

import torch
from torch import Tensor

from dccbench.kernels import tiles


def fused_gate(row: Tensor, squeeze: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """Return α (B, C, 2) from the top row (B, W, C), its weights (2, W), w1 (C, R, 2) and w2 (R, C, 2)."""
    gain: Tensor = _gate(row, squeeze, w1, w2)[0]
    return gain


@torch.library.custom_op("dccbench::fused_gate", mutates_args=())
def _gate(row: Tensor, squeeze: Tensor, w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return α, and for the backward pass the squeezed row and the hidden layer."""
    from dccbench.kernels.triton_kernels import gate_kernel

    outputs: tuple[Tensor, Tensor, Tensor] = _gate_outputs(row, squeeze, w1, w2)
    if len(row):
        # A view of the tokens' top row is read where it lies.
        row = row if row[0].is_contiguous() else row.contiguous()
        with torch.cuda.device_of(row):
            gate_kernel[len(row),](
                row, row.stride(0), squeeze, w1.contiguous(), w2.contiguous(), *outputs, **_sizes(squeeze, w1)
            )
    return outputs


@torch.library.custom_op("dccbench::fused_gate_backward", mutates_args=())
def _gradients(
    d_gain: Tensor, squeeze: Tensor, w1: Tensor, w2: Tensor, squeezed: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the row, w1 and w2, in fp32."""
    from dccbench.kernels.triton_kernels import gate_gradient_kernel

    d_gain, d_hidden = d_gain.contiguous(), torch.empty_like(hidden)
    d_row = d_gain.new_empty(len(d_gain), squeeze.shape[1], len(w1))
    if len(d_gain):
        with torch.cuda.device_of(d_gain):
            gate_gradient_kernel[len(d_gain),](
                d_gain, squeeze, w1.contiguous(), w2.contiguous(), d_hidden, d_row, **_sizes(squeeze, w1)
            )
    d_w1, d_w2 = (
        torch.view_as_real(torch.view_as_complex(given).mH @ torch.view_as_complex(gradient))
        for given, gradient in ((squeezed, d_hidden), (hidden, d_gain))
    )
    return d_row, d_w1, d_w2


@_gate.register_fake
def _gate_outputs(row: Tensor, squeeze: Tensor, w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gain, squeezed, hidden = (
        row.new_empty(row.shape[0], width, 2, dtype=torch.float32) for width in (len(w1), len(w1), len(w2))
    )
    return gain, squeezed, hidden


@_gradients.register_fake
def _gradient_outputs(
    d_gain: Tensor, squeeze: Tensor, w1: Tensor, w2: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    d_row = d_gain.new_empty(d_gain.shape[0], squeeze.shape[1], len(w1))
    return d_row, d_gain.new_empty(w1.shape), d_gain.new_empty(w2.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[1:], *output[1:])
    # Otherwise autograd would fill gradients for the two that are only kept with zeros.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_gain: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if d_gain is None:
        return (None,) * 4
    d_row, d_w1, d_w2 = _gradients(d_gain, *ctx.saved_tensors)
    return d_row, None, d_w1, d_w2


_gate.register_autograd(_backward, setup_context=_save)


def _sizes(squeeze: Tensor, w1: Tensor) -> dict[str, int]:
    channels, hidden, _ = w1.shape
    return {
        "WIDTH": squeeze.shape[1],
        "CHANNELS": channels,
        "HIDDEN": hidden,
        "WIDTH_BLOCK": tiles.block_for(squeeze.shape[1]),
        "CHANNEL_BLOCK": tiles.CHANNEL_BLOCK,
        "HIDDEN_BLOCK": tiles.block_for(hidden),
        "num_warps": 4,
        "num_stages": 1,
    }
