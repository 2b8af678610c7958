"""Scores along a study's axes: on validation images for its search, and on the test split for its grid."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from pydantic import JsonValue

from dccbench.report.figures.legend import add_legend, draw_legend, legend_label, look_in, start_study_plot
from dccbench.report.figures.style import Plot
from dccbench.report.stats.contrasts import lines_along
from dccbench.report.stats.groups import Group
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.report.stats.values import value_text
from dccbench.report.tables.table import printable

# From this ratio of highest to lowest, values are taken to be spaced by factors.
LOG_AXIS_RATIO = 8
_NAMES = {"lr": "Learning rate"}


def axis_plots(study: Study) -> Iterator[Plot]:
    for key, values in (study.rule.search.axes if study.rule.search else {}).items():
        yield from _search_plot(study, key, values)
    for key, values in study.rule.grid.items():
        yield from _grid_plot(study, key, values)


def _lay_out(axes: Axes, values: Sequence[JsonValue]) -> list[float]:
    """Put a tick at each value, and return their places."""
    places = [float(value) for value in values if isinstance(value, int | float)]
    if len(places) < len(values):
        places = [float(index) for index in range(len(values))]
    elif max(places) >= LOG_AXIS_RATIO * min(places) > 0:
        axes.set_xscale("log")
    labels = [printable(value_text(value))[:20] for value in values]
    axes.set_xticks(places, labels, rotation=45 if sum(map(len, labels)) > 45 else 0)
    axes.set_xticks([], minor=True)
    return places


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
    if not (lines := [(group, scores) for group, scores in every if set(scores) != {None}]):
        return
    figure, axes = start_study_plot(study, _NAMES.get(key, key), "Validation top-1 (%)")
    places = _lay_out(axes, values)
    for group, scores in lines:
        look, heights = look_in(study, group), [float("nan") if each is None else each for each in scores]
        axes.plot(
            places, heights, color=look.colour, marker=look.marker, markerfacecolor="none", linewidth=1.1
        )
        if group.chosen:
            best = values.index(group.chosen[key])
            axes.plot(places[best], heights[best], color=look.colour, marker=look.marker, markersize=9)
    add_legend(figure, study, [group for group, _ in lines], {})
    caption = (
        f"The search: accuracy on validation images against {_NAMES.get(key, key).lower()}. A large filled "
        "marker is the choice, and a trial that diverged or has not ended has no point."
    )
    if study.rule.search and len(study.rule.search.axes) > 1:
        caption += " Each point is the best over the other searched keys."
    yield Plot(f"search-{key}", caption, figure)


def _grid_plot(study: Study, key: str, values: Sequence[JsonValue]) -> Iterator[Plot]:
    if not (lines := lines_along([group for group in study.groups if group.finished], key, values)):
        return
    figure, axes = start_study_plot(study, _NAMES.get(key, printable(key)), "Top-1 (%)")
    places, entries = _lay_out(axes, values), []
    for (model, held), line in lines.items():
        look = look_in(study, line[0])
        axes.errorbar(
            [places[values.index(group.values[key])] for group in line],
            [group.top1 or 0 for group in line],
            yerr=[group.top1_std or 0 for group in line],
            color=look.colour,
            marker=look.marker,
            markerfacecolor="none",
            linewidth=1.1,
            elinewidth=0.8,
        )
        entries.append((marked(legend_label(model, held), (m for g in line for m in g.marks)), look))
    draw_legend(figure, entries, {})
    caption = f"Accuracy against {key}. Bars are one standard deviation over seeds."
    # A model's argument can have any name, and this one becomes a file's.
    yield Plot(f"grid-{key if key.isidentifier() else list(study.rule.grid).index(key)}", caption, figure)
