"""The Triton kernels. Importing this file needs Triton.

Cosines are even and sines are odd, so each token is folded with its mirror image (−m, −n): the sum gives
the real part of the spectrum and the difference gives the imaginary part. That halves the matrix products.

All tensors but the gate's row are contiguous. `waves` is (padded bins, 2, PADDED_TOKENS): the cosines and the
negated sines of the orthonormal transform, with zeros as padding. Its dtype is that of the products, which
accumulate in fp32.
"""

import triton
import triton.language as tl


@triton.jit
def filter_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor | None,
    waves: tl.tensor,
    y: tl.tensor,
    CONJUGATE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_TOKENS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    BIN_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """Filter one block of channels of one image. With CONJUGATE, this maps y's gradient to x's."""
    channel_blocks = tl.cdiv(CHANNELS, CHANNEL_BLOCK)
    image = (tl.program_id(0) // channel_blocks).to(tl.int64)
    channels = tl.program_id(0) % channel_blocks * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    start = image * (HEIGHT * WIDTH * CHANNELS)
    dtype = waves.dtype.element_ty
    tokens = tl.arange(0, PADDED_TOKENS)
    if gain is not None:
        gain_real, gain_imag = _load_pairs(
            gain + image * (2 * CHANNELS), tl.arange(0, 1), channels, 1, CHANNELS
        )
    y_even = tl.zeros((PADDED_TOKENS, CHANNEL_BLOCK), tl.float32)
    y_odd = tl.zeros((PADDED_TOKENS, CHANNEL_BLOCK), tl.float32)
    for first_bin in range(0, HEIGHT * (WIDTH // 2 + 1), BIN_BLOCK):
        bins = first_bin + tl.arange(0, BIN_BLOCK)
        real, imag = _transform(
            x + start, waves, bins, channels, HEIGHT, WIDTH, CHANNELS, PADDED_TOKENS, TOKEN_BLOCK
        )
        by_real, by_imag = _load_pairs(weight, bins, channels, HEIGHT * (WIDTH // 2 + 1), CHANNELS)
        if gain is not None:
            by_real, by_imag = _multiply(by_real, by_imag, gain_real, gain_imag)
        if CONJUGATE:
            by_imag = -by_imag
        real, imag = _multiply(real, imag, by_real, by_imag)
        cos, minus_sin = _load_waves(waves, bins, tokens, PADDED_TOKENS)
        copies = _copies(bins, WIDTH)
        y_even = _dot(tl.trans(cos), (real * copies).to(dtype), y_even)
        y_odd = _dot(tl.trans(minus_sin), (imag * copies).to(dtype), y_odd)

    own, has_own, mirror, has_mirror = _token_offsets(tokens, channels, HEIGHT, WIDTH, CHANNELS)
    tl.store(y + start + own, (y_even + y_odd).to(y.dtype.element_ty), has_own)
    tl.store(y + start + mirror, (y_even - y_odd).to(y.dtype.element_ty), has_mirror)


@triton.jit
def parameter_gradient_kernel(
    x: tl.tensor,
    dy: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor | None,
    waves: tl.tensor,
    d_weight_parts: tl.tensor,
    d_gain_parts: tl.tensor,
    batch: tl.tensor,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_TOKENS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    BIN_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """Take one block of bins and channels through GROUP images, transforming x again.

    Each program writes its own part of `d_weight_parts` (groups, bins, C, 2) and of `d_gain_parts`
    (blocks of bins, B, C, 2). The caller adds the parts up, which unlike atomics has a fixed order.
    """
    bin_count: tl.constexpr = HEIGHT * (WIDTH // 2 + 1)
    # Programs that read the same tokens are neighbours, so that all but the first find them in cache.
    bin_blocks = tl.cdiv(bin_count, BIN_BLOCK)
    bin_block, group = tl.program_id(0) % bin_blocks, (tl.program_id(0) // bin_blocks).to(tl.int64)
    bins = bin_block * BIN_BLOCK + tl.arange(0, BIN_BLOCK)
    channels = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    copies = _copies(bins, WIDTH)
    if gain is not None:
        weight_real, weight_imag = _load_pairs(weight, bins, channels, bin_count, CHANNELS)
    total_real = tl.zeros((BIN_BLOCK, CHANNEL_BLOCK), tl.float32)
    total_imag = tl.zeros((BIN_BLOCK, CHANNEL_BLOCK), tl.float32)
    for place in range(GROUP):
        image = group * GROUP + place
        if image < batch:
            start = image * (HEIGHT * WIDTH * CHANNELS)
            x_real, x_imag = _transform(
                x + start, waves, bins, channels, HEIGHT, WIDTH, CHANNELS, PADDED_TOKENS, TOKEN_BLOCK
            )
            dy_real, dy_imag = _transform(
                dy + start, waves, bins, channels, HEIGHT, WIDTH, CHANNELS, PADDED_TOKENS, TOKEN_BLOCK
            )
            # The gradient of this image's whole filter, gain times weight.
            real, imag = _multiply(dy_real * copies, dy_imag * copies, x_real, -x_imag)
            if gain is not None:
                row = tl.arange(0, 1)
                d_real, d_imag = _multiply(real, imag, weight_real, -weight_imag)
                d_real, d_imag = tl.sum(d_real, 0)[None, :], tl.sum(d_imag, 0)[None, :]
                d_gain = d_gain_parts + (bin_block * batch + image) * (2 * CHANNELS)
                _store_pairs(d_gain, row, channels, 1, CHANNELS, d_real, d_imag)
                gain_real, gain_imag = _load_pairs(gain + image * (2 * CHANNELS), row, channels, 1, CHANNELS)
                real, imag = _multiply(real, imag, gain_real, -gain_imag)
            total_real += real
            total_imag += imag
    d_weight = d_weight_parts + group * (2 * bin_count * CHANNELS)
    _store_pairs(d_weight, bins, channels, bin_count, CHANNELS, total_real, total_imag)


@triton.jit
def gate_kernel(
    row: tl.tensor,
    image_stride: tl.tensor,
    squeeze: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    gain: tl.tensor,
    squeezed: tl.tensor,
    hidden: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
) -> None:
    """Take one image's top row to α, in fp32. A vector is a block of one row, and `squeeze` is (2, WIDTH)."""
    image, one = tl.program_id(0).to(tl.int64), tl.arange(0, 1)
    columns, units = tl.arange(0, WIDTH_BLOCK)[:, None], tl.arange(0, HIDDEN_BLOCK)
    to_real, to_imag = _load_squeeze(squeeze, columns, WIDTH)
    hidden_real = tl.zeros((1, HIDDEN_BLOCK), tl.float32)
    hidden_imag = tl.zeros((1, HIDDEN_BLOCK), tl.float32)
    for first in range(0, CHANNELS, CHANNEL_BLOCK):
        channels = first + tl.arange(0, CHANNEL_BLOCK)
        offsets, mask = (
            columns * CHANNELS + channels[None, :],
            (columns < WIDTH) & (channels[None, :] < CHANNELS),
        )
        values = tl.load(row + image * image_stride + offsets, mask, 0.0).to(tl.float32)
        real, imag = tl.sum(values * to_real, 0)[None, :], tl.sum(values * to_imag, 0)[None, :]
        _store_pairs(squeezed + image * (2 * CHANNELS), one, channels, 1, CHANNELS, real, imag)
        by_real, by_imag = _load_pairs(w1, channels, units, CHANNELS, HIDDEN)
        real, imag = _times_matrix(real, imag, by_real, by_imag)
        hidden_real += real
        hidden_imag += imag
    _store_pairs(hidden + image * (2 * HIDDEN), one, units, 1, HIDDEN, hidden_real, hidden_imag)
    for first in range(0, CHANNELS, CHANNEL_BLOCK):
        channels = first + tl.arange(0, CHANNEL_BLOCK)
        by_real, by_imag = _load_pairs(w2, units, channels, HIDDEN, CHANNELS)
        real, imag = _times_matrix(hidden_real, hidden_imag, by_real, by_imag)
        _store_pairs(gain + image * (2 * CHANNELS), one, channels, 1, CHANNELS, real, imag)


@triton.jit
def gate_gradient_kernel(
    d_gain: tl.tensor,
    squeeze: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    d_hidden: tl.tensor,
    d_row: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
) -> None:
    """Take one image's gradient back through the conjugate transposes of w2 and w1, to its top row."""
    image, one = tl.program_id(0).to(tl.int64), tl.arange(0, 1)
    columns, units = tl.arange(0, WIDTH_BLOCK)[:, None], tl.arange(0, HIDDEN_BLOCK)
    to_real, to_imag = _load_squeeze(squeeze, columns, WIDTH)
    hidden_real = tl.zeros((1, HIDDEN_BLOCK), tl.float32)
    hidden_imag = tl.zeros((1, HIDDEN_BLOCK), tl.float32)
    for first in range(0, CHANNELS, CHANNEL_BLOCK):
        channels = first + tl.arange(0, CHANNEL_BLOCK)
        real, imag = _load_pairs(d_gain + image * (2 * CHANNELS), one, channels, 1, CHANNELS)
        by_real, by_imag = _load_pairs(w2, units, channels, HIDDEN, CHANNELS)
        real, imag = _times_matrix(real, imag, tl.trans(by_real), -tl.trans(by_imag))
        hidden_real += real
        hidden_imag += imag
    _store_pairs(d_hidden + image * (2 * HIDDEN), one, units, 1, HIDDEN, hidden_real, hidden_imag)
    for first in range(0, CHANNELS, CHANNEL_BLOCK):
        channels = first + tl.arange(0, CHANNEL_BLOCK)
        by_real, by_imag = _load_pairs(w1, channels, units, CHANNELS, HIDDEN)
        real, imag = _times_matrix(hidden_real, hidden_imag, tl.trans(by_real), -tl.trans(by_imag))
        offsets, mask = (
            columns * CHANNELS + channels[None, :],
            (columns < WIDTH) & (channels[None, :] < CHANNELS),
        )
        tl.store(d_row + image * (WIDTH * CHANNELS) + offsets, to_real * real + to_imag * imag, mask)


@triton.jit
def _load_squeeze(squeeze: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    real = tl.load(squeeze + columns, columns < WIDTH, 0.0)
    imag = tl.load(squeeze + WIDTH + columns, columns < WIDTH, 0.0)
    return real.to(tl.float32), imag.to(tl.float32)


@triton.jit
def _times_matrix(
    real: tl.tensor, imag: tl.tensor, by_real: tl.tensor, by_imag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Multiply a complex row (1, I) by (I, O). One row is too few for tensor cores."""
    real, imag = _multiply(tl.trans(real), tl.trans(imag), by_real, by_imag)
    return tl.sum(real, 0)[None, :], tl.sum(imag, 0)[None, :]


@triton.jit
def _transform(
    image: tl.tensor,
    waves: tl.tensor,
    bins: tl.tensor,
    channels: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_TOKENS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block (bins, channels) of one image's spectrum."""
    real = tl.zeros((bins.shape[0], channels.shape[0]), tl.float32)
    imag = tl.zeros((bins.shape[0], channels.shape[0]), tl.float32)
    for first_token in range(0, (HEIGHT // 2 + 1) * WIDTH, TOKEN_BLOCK):
        tokens = first_token + tl.arange(0, TOKEN_BLOCK)
        own, has_own, mirror, has_mirror = _token_offsets(tokens, channels, HEIGHT, WIDTH, CHANNELS)
        values = tl.load(image + own, has_own, 0.0).to(tl.float32)
        mirrored = tl.load(image + mirror, has_mirror, 0.0).to(tl.float32)
        cos, minus_sin = _load_waves(waves, bins, tokens, PADDED_TOKENS)
        real = _dot(cos, (values + mirrored).to(cos.dtype), real)
        imag = _dot(minus_sin, (values - mirrored).to(cos.dtype), imag)
    return real, imag


@triton.jit
def _token_offsets(
    tokens: tl.tensor, channels: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the offsets and mask of the tokens in rows 0 to H//2, then those of their mirror images."""
    tokens = tokens[:, None]
    row, column = tokens // WIDTH, tokens % WIDTH
    mirrors = (HEIGHT - row) * WIDTH + (WIDTH - column) % WIDTH
    has_channel = channels[None, :] < CHANNELS
    # Rows 0 and H/2 mirror onto themselves. They are taken whole, with nothing folded onto them.
    has_own, has_mirror = (2 * row <= HEIGHT) & has_channel, (row > 0) & (2 * row < HEIGHT) & has_channel
    return tokens * CHANNELS + channels[None, :], has_own, mirrors * CHANNELS + channels[None, :], has_mirror


@triton.jit
def _load_waves(
    waves: tl.tensor, bins: tl.tensor, tokens: tl.tensor, PADDED_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    cos = waves + bins[:, None] * (2 * PADDED_TOKENS) + tokens[None, :]
    return tl.load(cos), tl.load(cos + PADDED_TOKENS)


@triton.jit
def _pair_offsets(
    rows: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and mask of a block of complex numbers in a tensor (ROWS, CHANNELS, 2)."""
    rows, channels = rows[:, None, None], channels[None, :, None]
    offsets = (rows * CHANNELS + channels) * 2 + tl.arange(0, 2)[None, None, :]
    return offsets, (rows < ROWS) & (channels < CHANNELS)


@triton.jit
def _load_pairs(
    pairs: tl.tensor, rows: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offsets, mask = _pair_offsets(rows, channels, ROWS, CHANNELS)
    real, imag = tl.split(tl.load(pairs + offsets, mask, 0.0).to(tl.float32))
    return real, imag


@triton.jit
def _store_pairs(
    pairs: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    real: tl.tensor,
    imag: tl.tensor,
) -> None:
    offsets, mask = _pair_offsets(rows, channels, ROWS, CHANNELS)
    tl.store(pairs + offsets, tl.join(real, imag), mask)


@triton.jit
def _copies(bins: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """An inner column of the half spectrum also stands for its mirror image."""
    column = bins[:, None] % (WIDTH // 2 + 1)
    return tl.where((column == 0) | (2 * column == WIDTH), 1.0, 2.0)


@triton.jit
def _multiply(
    real: tl.tensor, imag: tl.tensor, by_real: tl.tensor, by_imag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return real * by_real - imag * by_imag, real * by_imag + imag * by_real


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    # Three TF32 products give nearly fp32's accuracy on tensor cores. bf16 operands ignore the setting.
    return tl.dot(left, right, total, input_precision="tf32x3")
