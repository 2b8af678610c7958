"""A colour and a marker for each model, so that no two in one plot look alike."""

import colorsys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dccbench.report.figures.style import LineStyle, add_legend
from dccbench.report.marks import marked
from dccbench.report.rows import Row, grouped

# Okabe and Ito's palette, then tones from Paul Tol's. Markers differ too, for print.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
SKY, PINK, INDIGO, WINE, OLIVE, GREY = "#56B4E9", "#CC79A7", "#332288", "#882255", "#999933", "#666666"
TEAL, BLACK = "#44AA99", "#000000"
_SPARE_COLOURS = (ORANGE, PINK, INDIGO, SKY, WINE, OLIVE, GREY, BLACK, VERMILION, BLUE, GREEN, TEAL)
MARKERS = "os^Dv<>PXphd*"


@dataclass(frozen=True)
class SeriesStyle:
    colour: str
    marker: str

    def keywords(self, fill: str = "none") -> dict[str, Any]:
        """Return those for its line. Markers are hollow, because an ablation's arms overlap."""
        return {"color": self.colour, "marker": self.marker, "markerfacecolor": fill}


CUSTOM_STYLE = SeriesStyle(BLACK, "*")
# A model's nano and Ti sizes share a style, and a mixer has its model's.
USUAL_STYLES = {
    name.format(size): style
    for size in ("ti", "nano")
    for names, style in {
        ("dccnet_{}", "dcc"): SeriesStyle(BLUE, "o"),
        ("dcc_fft",): SeriesStyle(SKY, "."),
        ("gfnet_{}", "global_filter"): SeriesStyle(VERMILION, "s"),
        ("deit_{}", "attention_{}", "attention"): SeriesStyle(GREEN, "^"),
        ("attention_naive",): SeriesStyle(OLIVE, "v"),
        ("gfnet_{}_res2",): SeriesStyle(ORANGE, "D"),
        ("dccnet_{}_res1",): SeriesStyle(SKY, "v"),
        ("dccnet_{}_plus1",): SeriesStyle(PINK, "P"),
        ("dccnet_{}_spatial",): SeriesStyle(WINE, "X"),
        ("nomixer_{}",): SeriesStyle(GREY, "h"),
        ("dccnet_ti_r8", "dccnet_nano_r2"): SeriesStyle(INDIGO, "<"),
        ("dccnet_ti_r32", "dccnet_nano_r8"): SeriesStyle(OLIVE, ">"),
        ("linear_attention_{}",): SeriesStyle(TEAL, "<"),
        ("pooling_{}",): SeriesStyle(GREY, "p"),
        ("depthwise_{}",): SeriesStyle(WINE, "d"),
        ("token_mlp_{}",): SeriesStyle(INDIGO, ">"),
        ("fnet_{}",): SeriesStyle(SKY, "P"),
        ("afno_{}",): SeriesStyle(PINK, "X"),
    }.items()
    for name in names
}


def styles_of(arms: Sequence[Row]) -> dict[int, SeriesStyle]:
    """Return each arm's, alike in all its plots. A grid shows the model by colour, the point by marker."""
    wishes = {
        arm["model"]: CUSTOM_STYLE if arm["is_custom"] else USUAL_STYLES.get(arm["model"]) for arm in arms
    }
    markers = dict(zip(grouped(arms, "point_text"), MARKERS, strict=False))
    if len(wishes) > 1 and 1 < len(markers) < len(MARKERS):
        of_model = dict(zip(wishes, distinct_styles(list(wishes.values())), strict=True))
        styles = [SeriesStyle(of_model[arm["model"]].colour, markers[arm["point_text"]]) for arm in arms]
    else:
        styles = distinct_styles([wishes[arm["model"]] for arm in arms])
    return {arm["arm"]: style for arm, style in zip(arms, styles, strict=True)}


def entries_of(arms: Sequence[Row], styles: Mapping[int, SeriesStyle]) -> list[tuple[str, SeriesStyle]]:
    return [(marked(arm["full_title"], arm["marks"]), styles[arm["arm"]]) for arm in arms]


def with_legend(
    figure: Figure, entries: Sequence[tuple[str, SeriesStyle]], lines: Mapping[str, LineStyle] | None = None
) -> Figure:
    models = [(label, Line2D([], [], **style.keywords())) for label, style in entries]
    kinds = [(label, Line2D([], [], color=BLACK, linestyle=line)) for label, line in (lines or {}).items()]
    return add_legend(figure, [*models, *kinds])


def distinct_styles(wishes: Sequence[SeriesStyle | None]) -> list[SeriesStyle]:
    """Grant each wish whose colour and marker are still free, and give the rest what is least used."""
    styles: dict[int, SeriesStyle] = {}
    for place, wish in enumerate(wishes):
        if wish and all(wish.colour != had.colour and wish.marker != had.marker for had in styles.values()):
            styles[place] = wish
    taken = {style.colour for style in styles.values()}
    uses = Counter(style.marker for style in styles.values())
    colours = (colour for colour in _colours() if colour not in taken)
    for place in range(len(wishes)):
        if place not in styles:
            styles[place] = SeriesStyle(next(colours), min(MARKERS, key=lambda marker: uses[marker]))
            uses[styles[place].marker] += 1
    return [styles[place] for place in range(len(wishes))]


def _colours() -> Iterator[str]:
    yield from _SPARE_COLOURS
    # Steps of the golden ratio keep each new hue far from those before it.
    for step in count():
        yield to_hex(colorsys.hsv_to_rgb(step * 0.618034 % 1, 0.85, 0.85 - 0.15 * (step % 3)))
