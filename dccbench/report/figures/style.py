"""What every figure shares: a paper's widths and type sizes, labels that fit, and its files."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from dccbench.report.words import printable

LineStyle = Literal["-", "--", ":", "-."]

DPI = 240
COLUMN_INCHES, TWO_COLUMNS_INCHES = 3.3, 6.9
# A panel, and the room for its ticks and their label.
PANEL_INCHES, AXIS_INCHES = 1.8, 0.42
# Axis labels have the larger size, and all other text the smaller.
LARGE_POINTS, SMALL_POINTS = 8, 7
LINE_INCHES = 1.2 * SMALL_POINTS / 72
MOST_CHARACTERS = 160

_STYLE: dict[Any, dict[str, Any]] = {
    "axes": {
        **{"axisbelow": True, "formatter.useoffset": False, "grid": True, "linewidth": 0.6},
        **{"labelpad": 3, "labelsize": LARGE_POINTS, "spines.right": False, "spines.top": False},
        # Finding a place for the title would measure the whole panel again.
        **{"titlelocation": "left", "titlepad": 4, "titlesize": LARGE_POINTS, "titley": 1},
    },
    "font": {"size": SMALL_POINTS},
    "grid": {"color": "#E4E4E4", "linewidth": 0.5},
    "legend": {
        "frameon": False,
        "borderpad": 0,
        "columnspacing": 1.2,
        "handletextpad": 0.5,
        "labelspacing": 0.3,
    },
    "lines": {"linewidth": 1, "markeredgewidth": 0.8, "markersize": 4},
    "pdf": {"fonttype": 42},  # publishers refuse Type 3 fonts
    # Text is then as wide in the PDF as in the PNG, and a user's label may hold dollar signs.
    "text": {"hinting": "no_hinting", "parse_math": False},
    **{axis: {"major.pad": 2, "major.size": 2.5, "major.width": 0.6} for axis in ("xtick", "ytick")},
}


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: Figure
    # It helps to find out why a run goes wrong, and has no place in a paper.
    is_diagnostic: bool = False


@contextmanager
def house_style() -> Iterator[None]:
    """Build and render figures inside this."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        for group, values in _STYLE.items():
            matplotlib.rc(group, **values)
        yield


def start_figure(rows: int = 1, columns: int = 1, panel_inches: float = PANEL_INCHES) -> Figure:
    size = COLUMN_INCHES if columns == 1 else TWO_COLUMNS_INCHES, rows * (panel_inches + AXIS_INCHES)
    figure = Figure(figsize=size, dpi=DPI, layout="constrained")
    for axes in figure.subplots(rows, columns, squeeze=False).flat:
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], min_n_ticks=3))
    return figure


def start_plot(x_label: str, y_label: str = "", panel_inches: float = PANEL_INCHES) -> tuple[Figure, Axes]:
    figure = start_figure(panel_inches=panel_inches)
    (axes,) = figure.axes
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]]) -> Figure:
    """Put it below the panels, in as many columns as fit, and make the figure that much higher."""
    room, handle, gap = figure.get_figwidth() - 0.16, 0.25, 0.12
    labels = fitted([label for label, _ in entries], room - handle)
    columns = max(1, int((room + gap) / (max(map(width_inches, labels)) + handle + gap)))
    handles = [artist for _, artist in entries]
    legend = figure.legend(handles, ["label"] * len(labels), loc="outside lower center", ncols=columns)
    # Before version 3.10, matplotlib drops an entry whose label starts with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure.set_figheight(figure.get_figheight() + 1.15 * LINE_INCHES * lines + 0.08)
    return figure


def fitted(labels: Sequence[str], inches: float) -> list[str]:
    """Return each label wrapped to a width. Any that would then read alike are numbered."""
    texts = [" ".join(printable(label).split()) for label in labels]
    # Similar names tend to differ at the end, and the marks stand there too.
    half = MOST_CHARACTERS // 2
    texts = [text if len(text) <= MOST_CHARACTERS else f"{text[:half]}…{text[-half:]}" for text in texts]
    if max(Counter(texts).values(), default=0) > 1:
        texts = [f"({number}) {text}" for number, text in enumerate(texts, start=1)]
    return [_wrapped(text, inches) for text in texts]


@lru_cache(maxsize=4096)
def width_inches(label: str) -> float:
    font, measure = FontProperties(size=SMALL_POINTS), text_to_path.get_text_width_height_descent
    return max(measure(line, font, ismath=False)[0] for line in label.split("\n")) / 72


def height_inches(label: str) -> float:
    return LINE_INCHES * (label.count("\n") + 1)


def _wrapped(text: str, inches: float) -> str:
    label = text
    while (width := width_inches(label)) > inches and (longest := max(map(len, label.split("\n")))) > 1:
        characters = min(longest - 1, round(longest * inches / width) + 1)
        # A line must not end inside "lr = 0.1".
        label = textwrap.fill(text.replace(" = ", "\0=\0"), characters, break_on_hyphens=False).replace(
            "\0", " "
        )
    return label


def render(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    # With no date, the same records give the same bytes.
    figure.savefig(image, format=kind, metadata={"CreationDate": None} if kind == "pdf" else None)
    figure.set_layout_engine("none")  # a second file keeps the first one's layout
    return image.getvalue()


def plot_files(plots: Iterable[Plot]) -> dict[str, bytes | None]:
    """Return each plot as a PNG and a PDF, by the file's name."""
    return {f"{plot.name}.{kind}": render(plot.figure, kind) for plot in plots for kind in ("png", "pdf")}
