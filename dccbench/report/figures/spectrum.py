"""The paper's Fig. 3 from a trained run, and the variation of its gates."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from dccbench.records.spectrum import Gates, LayerSpectrum, Spectrum
from dccbench.report.figures.series import BLACK, BLUE
from dccbench.report.figures.style import Plot, start_figure, start_plot
from dccbench.report.words import anonymous

# A deeper model's two panels would not fit on a page one above the other.
_MOST_LAYERS_IN_A_COLUMN = 6
# About how wide a row of tiles is.
_TILES_INCHES = 2.6


def spectrum_plots(record: Spectrum, subject: str = "this run") -> list[Plot]:
    what = f"α·G for {anonymous(record.image)}" if record.image else "The static filters G"
    caption = (
        f"{what}, in {subject}. Each tile is one channel's spectrum, with frequency zero at its centre. "
        "Amplitude is relative to the tile's largest."
    )
    plots = [Plot("spectrum", caption, _filters(record))]
    if record.gates:
        caption = (
            f"The gate's variation over {record.gates.images:,} held-out images, in {subject}. "
            "Small points are channels, and the line is the whole layer. Top-1 accuracy is "
            f"{record.gates.top1:.1f}, or {record.gates.top1_frozen:.1f} with the gates frozen."
        )
        plots.append(Plot("gate", caption, _variation(record.gates)))
    return plots


def centred_spectra(layer: LayerSpectrum) -> NDArray[np.complex128]:
    """Return (channels, H, W). Going through the real kernel keeps only what acts on the tokens."""
    half = (np.array(layer.real) + 1j * np.array(layer.imag)).reshape(len(layer.real), layer.grid[0], -1)
    return np.fft.fftshift(np.fft.fft2(np.fft.irfft2(half, s=layer.grid)), axes=(1, 2))


def _filters(record: Spectrum) -> Figure:
    spectra = [centred_spectra(layer) for layer in record.layers]
    rows, columns = (2, 1) if len(spectra) <= _MOST_LAYERS_IN_A_COLUMN else (1, 2)
    figure = start_figure(rows, columns, 0.15 + _TILES_INCHES * len(spectra) / max(map(len, spectra)))
    first, second = figure.axes
    amplitudes = [abs(each) / abs(each).max(axis=(1, 2), keepdims=True).clip(min=1e-30) for each in spectra]
    _tiles(first, "(a) Amplitude", amplitudes, "viridis", {0: "0", 1: "1"})
    # A real bin's phase would otherwise flip between −π and π with rounding.
    phases = [np.angle(each * np.exp(-1e-9j)) for each in spectra]
    _tiles(second, "(b) Phase", phases, "twilight", {-np.pi: "−π", 0: "0", np.pi: "π"})
    return figure


def _tiles(
    axes: Axes, title: str, layers: list[NDArray[np.float64]], colours: str, ticks: dict[float, str]
) -> None:
    """One image with gaps, since a hundred axes take seconds to lay out."""
    # A pyramid's later layers have smaller grids, which are enlarged to fill their cells.
    side = max(layer.shape[1] for layer in layers)
    layers = [each.repeat(side // each.shape[1], 1).repeat(side // each.shape[1], 2) for each in layers]
    height, width = (max(layer.shape[axis] for layer in layers) + 1 for axis in (1, 2))
    channels = max(map(len, layers))
    mosaic = np.full((len(layers) * height - 1, channels * width - 1), np.nan)
    for row, layer in enumerate(layers):
        for column, tile in enumerate(layer):
            mosaic[row * height :, column * width :][: tile.shape[0], : tile.shape[1]] = tile
    axes.set(title=title, xlabel="Channel", ylabel="Layer", frame_on=False)
    shown = axes.imshow(
        mosaic, colours, vmin=min(ticks), vmax=max(ticks), interpolation="nearest", aspect="auto"
    )
    for set_ticks, count, step in (
        (axes.set_xticks, channels, width),
        (axes.set_yticks, len(layers), height),
    ):
        set_ticks((np.arange(count) + 0.5) * step - 1, [str(index + 1) for index in range(count)])
    axes.tick_params(length=0)
    axes.grid(visible=False)
    bar = axes.figure.colorbar(shown, cax=axes.inset_axes((1.03, 0.05, 0.03, 0.9)))
    bar.set_ticks(list(ticks), labels=list(ticks.values()))


def _variation(gates: Gates) -> Figure:
    figure, axes = start_plot("Layer", "Variation between images")
    numbers = range(1, len(gates.layers) + 1)
    for number, layer in zip(numbers, gates.layers, strict=True):
        across = number + np.linspace(-0.25, 0.25, len(layer.variation_by_channel))
        axes.plot(across, layer.variation_by_channel, ".", color=BLUE, markersize=2, alpha=0.6)
    axes.plot(numbers, [layer.variation for layer in gates.layers], color=BLACK, marker="o")
    axes.set_ylim(0, 1.03)
    axes.set_xticks(numbers[:: 1 + len(numbers) // 16])
    return figure
