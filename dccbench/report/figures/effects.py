"""Plots with a row for each thing: a study's ranking, its differences, and those at two model sizes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from dccbench.report.figures.series import BLACK, BLUE, GREY, VERMILION, SeriesStyle, styles_of, with_legend
from dccbench.report.figures.style import (
    COLUMN_INCHES,
    TWO_COLUMNS_INCHES,
    Plot,
    fitted,
    height_inches,
    start_plot,
)
from dccbench.report.inference import SEPARATE
from dccbench.report.marks import marked
from dccbench.report.rows import Row
from dccbench.report.sizes import SizePair

MOST_ROWS = 60
_LABEL_SHARE = 0.425
# A higher figure would not fit on a page, so it spans two columns, where its labels need fewer lines.
_MOST_INCHES_IN_A_COLUMN = 7
# Rows are placed in inches from the top.
_LEAST_ROW_INCHES, _ASIDE_INCHES = 0.21, 0.065
_DIFFERENCE = "Top-1 difference (points)"
_FILLED = "A filled point is better or worse even after allowing for the number of comparisons."


def ranking_plot(arms: Sequence[Row]) -> Plot | None:
    scored = sorted((arm for arm in arms if arm["seeds"]), key=lambda arm: -arm["top1"])
    if len(scored) < 2:
        return None
    shown, styles = scored[:MOST_ROWS], styles_of(arms)
    figure, axes, edges = _start(
        "Top-1 accuracy (%)", [marked(arm["full_title"], arm["marks"]) for arm in shown]
    )
    for arm, height, label in zip(shown, _middles(edges), axes.get_yticklabels(), strict=True):
        _draw_mean(axes, arm, "top1", height, styles[arm["arm"]])
        label.set_fontweight("bold" if arm["is_custom"] else "normal")
    _draw_seeds(axes, edges, [[each["top1"] for each in arm["scores"]] for arm in shown])
    caption = "Mean accuracy, with 95% intervals over seeds. Grey ticks are single seeds."
    return Plot("ranking", caption + _cut_short(scored), figure)


def effects_plot(comparisons: Sequence[Row]) -> Plot | None:
    measured = [row for row in comparisons if row["seeds"]]
    if len(measured) < 2:
        return None
    shown = measured[:MOST_ROWS]
    figure, axes, edges = _start(_DIFFERENCE, [marked(row["comparison"], row["marks"]) for row in shown])
    axes.axvline(0, color=BLACK, linewidth=0.6)
    bands = [
        [(-margin, top), (margin, top), (margin, bottom), (-margin, bottom)]
        for margin, (top, bottom) in zip((row["margin"] for row in shown), pairwise(edges), strict=True)
    ]
    axes.add_collection(PolyCollection(bands, color="#ECECEC", linewidth=0, antialiased=False, zorder=0))
    for (above, below), edge in zip(pairwise(shown), edges[1:-1], strict=True):
        if above["question"] != below["question"]:
            axes.axhline(edge, color="#BBBBBB", linewidth=0.5)
    for row, height in zip(shown, _middles(edges), strict=True):
        _draw_mean(axes, row, "difference", height, SeriesStyle(BLACK, "o"))
    _draw_seeds(axes, edges, [row["by_seed"] for row in shown])
    caption = (
        "Differences in accuracy, paired by seed, with 95% intervals. Grey ticks are single seeds, and "
        f"models count as equal inside the band. {_FILLED}"
    )
    return Plot("effects", caption + _cut_short(measured), figure)


def sizes_plot(pair: SizePair) -> Plot:
    shown = pair.effects[:MOST_ROWS]
    names = [
        marked(name, [*small["marks"], *large["marks"]])
        for name, (small, large) in zip(pair.names, shown, strict=False)
    ]
    figure, axes, edges = _start(_DIFFERENCE, names, least_inches=_LEAST_ROW_INCHES + _ASIDE_INCHES)
    axes.axvline(0, color=BLACK, linewidth=0.6)
    styles = SeriesStyle(BLUE, "o"), SeriesStyle(VERMILION, "s")
    for both, height in zip(shown, _middles(edges), strict=True):
        for row, style, aside in zip(both, styles, (-0.7 * _ASIDE_INCHES, 0.7 * _ASIDE_INCHES), strict=True):
            _draw_mean(axes, row, "difference", height + aside, style)
    caption = f"Each effect at two model sizes, with 95% intervals over seeds. {_FILLED}"
    return Plot("effects-by-size", caption, with_legend(figure, list(zip(pair.labels, styles, strict=True))))


def _start(
    x_label: str, names: Sequence[str], least_inches: float = _LEAST_ROW_INCHES
) -> tuple[Figure, Axes, list[float]]:
    """Also return the edges of the rows, each of which is as high as its label needs."""
    for width in (COLUMN_INCHES, TWO_COLUMNS_INCHES):
        labels = fitted(names, _LABEL_SHARE * width)
        edges = [0.0, *accumulate(max(least_inches, height_inches(label) + 0.05) for label in labels)]
        if edges[-1] <= _MOST_INCHES_IN_A_COLUMN:
            break
    figure, axes = start_plot(x_label, panel_inches=edges[-1])
    figure.set_figwidth(width)
    axes.set_yticks(_middles(edges), labels)
    axes.set_ylim(edges[-1], 0)
    axes.locator_params("x", nbins=5)
    axes.grid(axis="y", visible=False)
    return figure, axes, edges


def _middles(edges: Sequence[float]) -> list[float]:
    return [(top + bottom) / 2 for top, bottom in pairwise(edges)]


def _draw_mean(axes: Axes, row: Row, key: str, height: float, style: SeriesStyle) -> None:
    """A difference that is not separable is hollow."""
    filled = key != "difference" or row["adjusted_verdict"] in SEPARATE
    if row["low"] is not None:
        axes.plot([row["low"], row["high"]], [height, height], color=style.colour)
    axes.plot(row[key], height, **style.keywords(style.colour if filled else "white"))


def _draw_seeds(axes: Axes, edges: Sequence[float], scores: Sequence[Sequence[float]]) -> None:
    rows = [row + _ASIDE_INCHES for row, own in zip(_middles(edges), scores, strict=True) for _ in own]
    places = [score for own in scores for score in own]
    axes.plot(places, rows, "|", color=GREY, markersize=3, markeredgewidth=0.6)


def _cut_short(rows: Sequence[object]) -> str:
    return f" These are the first {MOST_ROWS} of {len(rows)}." if len(rows) > MOST_ROWS else ""
