"""The paper's Fig. 3 from a trained run, and the variation of its gates."""

import numpy as np
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray

from dccbench.records.spectrum import Gates, LayerSpectrum, Spectrum
from dccbench.report.figures.style import BLACK, Plot, look_of, shorten


def spectrum_plots(record: Spectrum) -> list[Plot]:
    what = f"α·G for {record.image}" if record.image else "The static filters G"
    caption = (
        f"{what}, in {record.run}. Each tile is one channel's spectrum, with frequency zero at its centre. "
        "Amplitude is relative to the tile's largest."
    )
    plots = [Plot("spectrum", caption, _filters(record, what))]
    if record.gates:
        caption = (
            f"The gate's variation over {record.gates.images:,} held-out images, in {record.run}. "
            "Small points are channels, and the line is the whole layer."
        )
        plots.append(Plot("gate", caption, _variation(record.model, record.gates)))
    return plots


def centred_spectra(layer: LayerSpectrum) -> NDArray[np.complex128]:
    """Return (channels, H, W). Going through the real kernel keeps only what acts on the tokens."""
    half = (np.array(layer.real) + 1j * np.array(layer.imag)).reshape(len(layer.real), layer.grid[0], -1)
    return np.fft.fftshift(np.fft.fft2(np.fft.irfft2(half, s=layer.grid)), axes=(1, 2))


def _filters(record: Spectrum, what: str) -> Figure:
    spectra = [centred_spectra(layer) for layer in record.layers]
    figure = Figure(figsize=(5.4, 1.5 + 1.1 * len(spectra)))
    figure.suptitle(shorten(f"{record.model}: {what}", 64), fontsize=10)
    upper, lower = figure.subfigures(2)  # type: ignore[misc]
    amplitudes = [abs(each) / abs(each).max(axis=(1, 2), keepdims=True).clip(min=1e-30) for each in spectra]
    _tiles(upper, "(a) Amplitude", amplitudes, "viridis", {0: "0", 1: "1"})
    # A real bin's phase would otherwise flip between −π and π with rounding.
    phases = [np.angle(each * np.exp(-1e-9j)) for each in spectra]
    _tiles(lower, "(b) Phase", phases, "twilight", {-np.pi: "−π", 0: "0", np.pi: "π"})
    return figure


def _tiles(
    panel: SubFigure, title: str, layers: list[NDArray[np.float64]], colours: str, ticks: dict[float, str]
) -> None:
    """One image with gaps, since a hundred axes take seconds to lay out."""
    height, width = (max(layer.shape[axis] for layer in layers) + 1 for axis in (1, 2))
    channels = max(map(len, layers))
    mosaic = np.full((len(layers) * height - 1, channels * width - 1), np.nan)
    for row, layer in enumerate(layers):
        for column, tile in enumerate(layer):
            mosaic[row * height :, column * width :][: tile.shape[0], : tile.shape[1]] = tile
    axes = panel.add_subplot(title=title, xlabel="Channel", ylabel="Layer", frame_on=False)
    shown = axes.imshow(mosaic, colours, vmin=min(ticks), vmax=max(ticks), interpolation="nearest")
    for set_ticks, count, step in (
        (axes.set_xticks, channels, width),
        (axes.set_yticks, len(layers), height),
    ):
        set_ticks((np.arange(count) + 0.5) * step - 1, [str(index + 1) for index in range(count)])
    axes.tick_params(length=0)
    axes.grid(visible=False)
    panel.colorbar(shown, shrink=0.8).set_ticks(list(ticks), labels=list(ticks.values()))


def _variation(model: str, gates: Gates) -> Figure:
    figure = Figure(figsize=(5.4, 3.4))
    title = f"{shorten(model, 24)}: top-1 {gates.top1:.1f}, or {gates.top1_frozen:.1f} with the gates frozen"
    axes = figure.add_subplot(title=title, xlabel="Layer", ylabel="Variation between images", ylim=(0, 1.03))
    look, numbers = look_of(model), range(1, len(gates.layers) + 1)
    for number, layer in zip(numbers, gates.layers, strict=True):
        across = number + np.linspace(-0.25, 0.25, len(layer.variation_by_channel))
        axes.plot(across, layer.variation_by_channel, ".", color=look.colour, markersize=3, alpha=0.6)
    axes.plot(numbers, [layer.variation for layer in gates.layers], color=BLACK, marker=look.marker)
    axes.set_xticks(numbers)
    return figure
