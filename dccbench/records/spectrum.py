"""What `spectrum` reads from a trained run: its filters, and how its gates vary."""

from dccbench.records.formats import Code, Percent, Record, Stored
from dccbench.records.privacy import PortableText


class LayerSpectrum(Record):
    grid: tuple[int, int]
    # The first few channels' half spectra, each flattened from (H, W//2+1).
    real: tuple[tuple[float, ...], ...]
    imag: tuple[tuple[float, ...], ...]


class LayerGate(Record):
    """Variation is the gate's standard deviation over images, divided by its root mean square."""

    rms: float
    variation: float
    variation_by_channel: tuple[float, ...]


class Gates(Record):
    images: int
    layers: tuple[LayerGate, ...]
    top1: Percent
    # With each gate fixed at its mean over these images.
    top1_frozen: Percent


class Spectrum(Stored):
    FILE_NAME = "spectrum.json"

    run: str
    model: str
    # The image whose gates scale the filters. With none, they are the static filters.
    image: str | None
    layers: tuple[LayerSpectrum, ...]
    gates: Gates | None
    command: tuple[PortableText, ...]
    code: Code
