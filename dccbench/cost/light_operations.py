"""Operations that count as no MACs: those that move data, or do a fixed amount of work for each element."""

import torch

_MOVE_DATA = """
    _conj as_strided broadcast_to cat channel_shuffle clone col2im complex concat conj conj_physical
    embedding empty_like expand_as eye fft_fftfreq fft_fftshift fft_ifftshift fft_rfftfreq fill flip im2col
    imag index_copy index_put index_select lift_fresh linspace masked_fill meshgrid moveaxis movedim new_ones
    numpy_T ones_like pad pixel_shuffle pixel_unshuffle real repeat repeat_interleave reshape_as resolve_conj
    resolve_neg rot90 scalar_tensor scatter slice_scatter sort swapaxes tensor_split tile topk tril triu
    unflatten unfold view_as view_as_complex view_as_real zero mT argsort alias broadcast_tensors
"""
_PER_ELEMENT = """
    adaptive_avg_pool1d adaptive_max_pool2d alpha_dropout amax amin argmax avg_pool1d avg_pool2d bernoulli
    cumsum dropout elu feature_dropout gelu glu hardsigmoid hardswish hardtanh leaky_relu linalg_norm
    linalg_vector_norm log_sigmoid log_softmax logsumexp max_pool1d max_pool2d max_pool2d_with_indices mean
    min mish norm polar prelu rand rand_like randn randn_like relu6 rms_norm rsub silu softmax softplus
    softshrink std std_mean sum var var_mean where upsample_bicubic2d
"""
_LISTED = {*_MOVE_DATA.split(), *_PER_ELEMENT.split()}


def is_light(operation: str) -> bool:
    """Anything unknown is heavy, so that a new kind of work is an error and never a zero."""
    namespace, _, name = operation.partition("::")
    if namespace != "aten":
        return False
    if name.removesuffix("_") in _LISTED:
        return True
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    return packet is not None and any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    )
