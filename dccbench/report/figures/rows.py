"""Plots with a row for each thing: a study's ranking, and its differences with their intervals."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from dccbench.report.figures.labels import fitted, height_inches
from dccbench.report.figures.layout import COLUMN_INCHES, TWO_COLUMNS_INCHES, lay_out, start_plot
from dccbench.report.figures.legend import looks_in
from dccbench.report.figures.looks import BLACK, GREY
from dccbench.report.figures.style import Plot
from dccbench.report.stats.comparisons import Comparison
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.report.tables.ranking import score_interval

MOST_ROWS = 60
_LABEL_SHARE = 0.425
# A higher figure would not fit on a page, so it spans two columns, where its labels need fewer lines.
_MOST_INCHES_IN_A_COLUMN = 7
# Rows are placed in inches from the top.
_LEAST_ROW_INCHES, _SEEDS_BELOW_INCHES = 0.21, 0.065


def ranking_plot(study: Study) -> Plot | None:
    groups = [group for group in study.ranked if group.finished]
    if len(groups) < 2:
        return None
    shown, looks = groups[:MOST_ROWS], looks_in(study)
    figure, axes, edges = _start("Top-1 accuracy (%)", [marked(group.title, group.marks) for group in shown])
    for group, row, label in zip(shown, _middles(edges), axes.get_yticklabels(), strict=True):
        look = looks[group]
        if interval := score_interval(study, group):
            axes.plot(interval, [row, row], color=look.colour)
        axes.plot(group.top1 or 0, row, color=look.colour, marker=look.marker, markersize=4.5)
        label.set_fontweight("bold" if group.is_own else "normal")
    _draw_seeds(axes, edges, [[result.top1 for result in group.results] for group in shown])
    caption = "Mean accuracy, with 95% intervals over seeds. Grey ticks are single seeds."
    return Plot("ranking", caption + _cut_short(groups), lay_out(figure, edges[-1]))


def effects_plot(comparisons: Sequence[Comparison]) -> Plot | None:
    measured = [each for each in comparisons if each.difference.mean is not None]
    if len(measured) < 2:
        return None
    shown = measured[:MOST_ROWS]
    names = [marked(each.question.name, each.marks) for each in shown]
    figure, axes, edges = _start("Top-1 difference (points)", names)
    axes.axvline(0, color=BLACK, linewidth=0.6)
    bands = [
        [(-margin, top), (margin, top), (margin, bottom), (-margin, bottom)]
        for margin, (top, bottom) in zip((c.question.margin for c in shown), pairwise(edges), strict=True)
    ]
    axes.add_collection(PolyCollection(bands, color="#ECECEC", linewidth=0, antialiased=False, zorder=0))
    for (above, below), edge in zip(pairwise(shown), edges[1:-1], strict=True):
        if above.question.text != below.question.text:
            axes.axhline(edge, color="#BBBBBB", linewidth=0.5)
    for comparison, row in zip(shown, _middles(edges), strict=True):
        if interval := comparison.difference.interval:
            axes.plot(interval, [row, row], color=BLACK)
        fill = BLACK if comparison.judgement.verdict in ("better", "worse") else "white"
        axes.plot(comparison.difference.mean or 0, row, color=BLACK, marker="o", markerfacecolor=fill)
    _draw_seeds(axes, edges, [each.difference.by_seed for each in shown])
    caption = (
        "Differences in accuracy, paired by seed, with 95% intervals. Grey ticks are single seeds, and "
        "models count as equal inside the band. A filled point is better or worse even after allowing for "
        "the number of comparisons."
    )
    return Plot("effects", caption + _cut_short(measured), lay_out(figure, edges[-1]))


def _start(x_label: str, names: Sequence[str]) -> tuple[Figure, Axes, list[float]]:
    """Also return the edges of the rows, each of which is as high as its label needs."""
    for width in (COLUMN_INCHES, TWO_COLUMNS_INCHES):
        labels = fitted(names, _LABEL_SHARE * width)
        edges = [0.0, *accumulate(max(_LEAST_ROW_INCHES, height_inches(label) + 0.05) for label in labels)]
        if edges[-1] <= _MOST_INCHES_IN_A_COLUMN:
            break
    figure, axes = start_plot(x_label)
    figure.set_figwidth(width)
    axes.set_yticks(_middles(edges), labels)
    axes.set_ylim(edges[-1], 0)
    axes.locator_params("x", nbins=5)
    axes.grid(axis="y", visible=False)
    return figure, axes, edges


def _middles(edges: Sequence[float]) -> list[float]:
    return [(top + bottom) / 2 for top, bottom in pairwise(edges)]


def _draw_seeds(axes: Axes, edges: Sequence[float], scores: Sequence[Sequence[float]]) -> None:
    rows = [row + _SEEDS_BELOW_INCHES for row, own in zip(_middles(edges), scores, strict=True) for _ in own]
    places = [score for own in scores for score in own]
    axes.plot(places, rows, "|", color=GREY, markersize=3, markeredgewidth=0.6)


def _cut_short(rows: Sequence[object]) -> str:
    return f" These are the first {MOST_ROWS} of {len(rows)}." if len(rows) > MOST_ROWS else ""
