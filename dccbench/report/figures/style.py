"""What every plot shares: one look for each model, and one way to save."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import matplotlib
from matplotlib.figure import Figure

from dccbench.records.atomic import write_atomically
from dccbench.report.tables.table import printable

LineStyle = Literal["-", "--", ":", "-."]

SIZE_INCHES = (5.4, 4.4)

# Okabe and Ito's palette, then darker tones from Paul Tol's. Markers differ too, for print.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
SKY, PINK, INDIGO, WINE, OLIVE, GREY = "#56B4E9", "#CC79A7", "#332288", "#882255", "#999933", "#666666"
TEAL, BLACK = "#44AA99", "#000000"


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str


# A model's nano and Ti sizes share a look, and a mixer has its model's.
_LOOKS = {
    name.format(size): look
    for size in ("ti", "nano")
    for names, look in {
        ("dccnet_{}", "dcc"): Look(BLUE, "o"),
        ("gfnet_{}", "global_filter"): Look(VERMILION, "s"),
        ("deit_{}", "attention"): Look(GREEN, "^"),
        ("attention_naive",): Look(OLIVE, "v"),
        ("gfnet_{}_res2",): Look(ORANGE, "D"),
        ("dccnet_{}_res1",): Look(SKY, "v"),
        ("dccnet_{}_plus1",): Look(PINK, "P"),
        ("dccnet_{}_spatial",): Look(WINE, "X"),
        ("nomixer_{}",): Look(GREY, "h"),
        ("dccnet_ti_r8", "dccnet_nano_r2"): Look(INDIGO, "<"),
        ("dccnet_ti_r32", "dccnet_nano_r8"): Look(OLIVE, ">"),
        ("attention_{}",): Look(GREEN, "v"),
        ("linear_attention_{}", "linear_attention"): Look(TEAL, "<"),
        ("pooling_{}", "pooling"): Look(GREY, "p"),
        ("depthwise_{}", "depthwise"): Look(WINE, "d"),
        ("token_mlp_{}", "token_mlp"): Look(INDIGO, ">"),
        ("fnet_{}", "fnet"): Look(SKY, "P"),
        ("afno_{}", "afno"): Look(PINK, "X"),
        ("pvt_t",): Look(TEAL, "p"),
        ("swin_t",): Look(BLACK, "d"),
    }.items()
    for name in names
}
_OTHER_COLOURS = (ORANGE, SKY, PINK, INDIGO, WINE, OLIVE, TEAL, BLACK)
_OTHER_MARKERS = "*8H1234+x"


def look_of(name: str) -> Look:
    """Any other model's look comes from its name, so it does not depend on what it is drawn with."""
    colour, marker = divmod(zlib.crc32(name.encode()), len(_OTHER_MARKERS))
    return _LOOKS.get(name, Look(_OTHER_COLOURS[colour % len(_OTHER_COLOURS)], _OTHER_MARKERS[marker]))


def shorten(label: str, width: int) -> str:
    return printable(label if len(label) <= width else label[: width - 1] + "…")


@contextmanager
def house_style() -> Iterator[None]:
    """Build and save figures inside this."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "axes.axisbelow": True,
                "axes.grid": True,
                "axes.spines.right": False,
                "axes.spines.top": False,
                "axes.titlesize": 10,
                "figure.constrained_layout.use": True,
                "font.size": 9,
                "grid.color": "#E4E4E4",
                "legend.frameon": False,
                "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
                "savefig.dpi": 160,
                "text.parse_math": False,  # a user's label may hold dollar signs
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
    figure.set_layout_engine("none")  # keeps the PNG's layout, which is slow to find
    write_atomically(folder / f"{name}.pdf", render(figure, "pdf"), durable=False)
    return png
