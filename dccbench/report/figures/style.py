"""What every figure shares: a paper's type sizes, and one way to save."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import matplotlib
from matplotlib.figure import Figure

from dccbench.records.atomic import write_atomically

LineStyle = Literal["-", "--", ":", "-."]

DPI = 240
# Axis labels have the larger size, and all other text the smaller.
LARGE_POINTS, SMALL_POINTS = 8, 7


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


@contextmanager
def house_style() -> Iterator[None]:
    """Build and save figures inside this."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "axes.axisbelow": True,
                "axes.formatter.useoffset": False,
                "axes.grid": True,
                "axes.labelpad": 3,
                "axes.labelsize": LARGE_POINTS,
                "axes.linewidth": 0.6,
                "axes.spines.right": False,
                "axes.spines.top": False,
                "axes.titlelocation": "left",
                "axes.titlepad": 4,
                "axes.titlesize": LARGE_POINTS,
                "axes.titley": 1,  # finding a place for it would measure the whole panel again
                "font.size": SMALL_POINTS,
                "grid.color": "#E4E4E4",
                "grid.linewidth": 0.5,
                "legend.frameon": False,
                "lines.linewidth": 1,
                "lines.markeredgewidth": 0.8,
                "lines.markersize": 4,
                "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
                "text.hinting": "no_hinting",  # so that text is as wide in the PDF as in the PNG
                "text.parse_math": False,  # a user's label may hold dollar signs
                "xtick.major.pad": 2,
                "xtick.major.size": 2.5,
                "xtick.major.width": 0.6,
                "ytick.major.pad": 2,
                "ytick.major.size": 2.5,
                "ytick.major.width": 0.6,
            }
        )
        yield


def render(figure: Figure, kind: Literal["png", "pdf"]) -> bytes:
    image = io.BytesIO()
    # With no date, the same records give the same bytes.
    figure.savefig(image, format=kind, metadata={"CreationDate": None} if kind == "pdf" else None)
    return image.getvalue()


def save(figure: Figure, folder: Path, name: str) -> bytes:
    """Write a PNG and a PDF, and return the PNG."""
    folder.mkdir(parents=True, exist_ok=True)
    png = render(figure, "png")
    write_atomically(folder / f"{name}.png", png, durable=False)
    write_atomically(folder / f"{name}.pdf", render(figure, "pdf"), durable=False)
    return png
