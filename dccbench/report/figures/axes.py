"""Scores along a study's axes: on validation images for its search, and on the test split for its grid."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import JsonValue

from dccbench.report.figures.labels import fitted, height_inches, width_inches
from dccbench.report.figures.layout import lay_out, start_plot
from dccbench.report.figures.legend import draw_legend, entries_of, looks_in
from dccbench.report.figures.names import slug
from dccbench.report.figures.style import Plot
from dccbench.report.stats.contrasts import lines_along
from dccbench.report.stats.groups import Group
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.report.stats.values import value_text

# From this ratio of highest to lowest, values are taken to be spaced by factors.
LOG_AXIS_RATIO = 8
_NAMES = {"lr": "Learning rate"}
# About how far apart the first and last ticks are.
_AXIS_INCHES = 2.4


def axis_plots(study: Study) -> Iterator[Plot]:
    for key, values in (study.rule.search.axes if study.rule.search else {}).items():
        yield from _search_plot(study, key, values)
    for key, values in study.rule.grid.items():
        yield from _grid_plot(study, key, values)


def _start(key: str, values: Sequence[JsonValue], y_label: str) -> tuple[Figure, Axes, list[float]]:
    """Put a tick at each value, and also return their places."""
    figure, axes = start_plot(fitted([_NAMES.get(key, key)], _AXIS_INCHES - 0.3)[0], y_label)
    labels = fitted([value_text(value) for value in values], 0.9)
    places = [float(value) for value in values if isinstance(value, int | float)]
    if len(places) < len(values):
        places = [float(index) for index in range(len(values))]
    elif max(places) >= LOG_AXIS_RATIO * min(places) > 0:
        axes.set_xscale("log")
    if _least_gap_inches(axes, places) < max(map(height_inches, labels)):
        # Even upright, the labels would overlap.
        axes.set_xscale("linear")
        places = [float(sorted(places).index(place)) for place in places]
    is_crowded = _least_gap_inches(axes, places) < max(map(width_inches, labels)) + 0.04
    axes.set_xticks(places, labels, rotation=90 if is_crowded else 0)
    axes.minorticks_off()
    return figure, axes, places


def _least_gap_inches(axes: Axes, places: Sequence[float]) -> float:
    spots = np.sort(axes.xaxis.get_transform().transform(np.array(places)))
    return float(_AXIS_INCHES * np.diff(spots).min() / (np.ptp(spots) or 1))


def _best_trials(group: Group, key: str, values: Sequence[JsonValue]) -> list[float | None]:
    """For each value, the best score over the other searched keys."""
    assert group.found, "a search's groups are its record's arms"
    trials = list(zip(group.found.arm.settings, group.found.trials, strict=True))
    return [
        max((t.result.top1 for s, t in trials if t and t.result and s.values[key] == value), default=None)
        for value in values
    ]


def _search_plot(study: Study, key: str, values: Sequence[JsonValue]) -> Iterator[Plot]:
    every = [(group, _best_trials(group, key, values)) for group in study.groups]
    lines = [(group, scores) for group, scores in every if set(scores) != {None}]
    if len(values) < 2 or sum(score is not None for _, scores in lines for score in scores) < 2:
        return
    figure, axes, places = _start(key, values, "Validation top-1 (%)")
    looks = looks_in(study)
    for group, scores in lines:
        look, heights = looks[group], [float("nan") if each is None else each for each in scores]
        axes.plot(places, heights, color=look.colour, marker=look.marker, markerfacecolor="none")
        if group.chosen:
            best = values.index(group.chosen[key])
            axes.plot(places[best], heights[best], color=look.colour, marker=look.marker, markersize=6)
    draw_legend(figure, entries_of([group for group, _ in lines], looks), {})
    caption = (
        f"The search: accuracy on validation images against {_NAMES.get(key, key).lower()}. A large filled "
        "marker is the choice, and a trial that diverged or has not ended has no point."
    )
    if study.rule.search and len(study.rule.search.axes) > 1:
        caption += " Each point is the best over the other searched keys."
    yield Plot(slug(f"search {key}"), caption, lay_out(figure))


def _grid_plot(study: Study, key: str, values: Sequence[JsonValue]) -> Iterator[Plot]:
    lines = lines_along([group for group in study.groups if group.finished], key, values)
    if all(len(line) < 2 for line in lines.values()):
        return
    figure, axes, places = _start(key, values, "Top-1 accuracy (%)")
    looks, entries = looks_in(study), []
    for names, line in lines.items():
        look = looks[line[0]]
        axes.errorbar(
            [places[values.index(group.values[key])] for group in line],
            [group.top1 or 0 for group in line],
            yerr=[group.top1_std or 0 for group in line],
            color=look.colour,
            marker=look.marker,
            markerfacecolor="none",
            elinewidth=0.7,
        )
        entries.append((marked(", ".join(filter(None, names)), (m for g in line for m in g.marks)), look))
    draw_legend(figure, entries, {})
    caption = f"Accuracy against {key}. Bars are one standard deviation over seeds."
    yield Plot(slug(f"grid {key}"), caption, lay_out(figure))
