"""Scores along an axis: a search's key, a grid's key, and the size of `eval`'s images."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import JsonValue

from dccbench.report.contrasts import held_text, lines_along
from dccbench.report.figures.series import entries_of, styles_of, with_legend
from dccbench.report.figures.style import Plot, fitted, height_inches, start_plot, width_inches
from dccbench.report.marks import marked
from dccbench.report.rows import Row, grouped
from dccbench.report.studies import Study
from dccbench.report.words import key_text, listed, value_text

# From this ratio of highest to lowest, values are taken to be spaced by factors.
LOG_AXIS_RATIO = 8
# About how far apart the first and last ticks are.
_AXIS_INCHES = 2.4
_BARS = "Bars are one standard deviation over seeds."


def axis_plots(study: Study, arms: Sequence[Row]) -> Iterator[Plot]:
    for key, values in (study.rule.search.axes if study.rule.search else {}).items():
        yield from _search_plot(study, arms, key, values)
    scored = [arm for arm in arms if arm["seeds"]]
    for key, values in study.rule.grid.items():
        is_matched = any(arm["trained_point"].get(key) != arm["point"].get(key) for arm in arms)
        lines = [
            (_line_title(line, key, is_matched), [arm | {"x": arm["point"][key]} for arm in line])
            for line in lines_along(scored, key, values)
        ]
        if any(means[1:] for _, means in lines):
            label = f"{key} of the model that is matched" if is_matched else _axis_label(key)
            figure = _means_along(arms, label, values, lines)
            yield Plot(f"grid {key}", f"Accuracy against {label}. {_BARS}", figure)


def resolution_plots(arms: Sequence[Row], further_means: Sequence[Row]) -> Iterator[Plot]:
    """Return one for each test set on which `eval` has scored a model at several sizes."""
    scored = (r | {"x": r["eval_size"] or r["spec"].budget.image_size} for r in further_means if r["seeds"])
    for name, means in grouped(scored, "test_set").items():
        lines = [
            (own[0]["full_title"], sorted(own, key=itemgetter("x"))) for own in grouped(means, "arm").values()
        ]
        if any(own[1:] for _, own in lines):
            figure = _means_along(arms, "Evaluation size (px)", sorted(grouped(means, "x")), lines)
            caption = f"Accuracy on {name} against the size of the images, with no further training. {_BARS}"
            yield Plot(f"resolution {name}", caption, figure)


def _axis_label(key: str) -> str:
    return key_text(key).capitalize() if key == "lr" else key


def _line_title(line: Sequence[Row], key: str, is_matched: bool) -> str:
    trained = f"{key} = {listed(value_text(arm['trained_point'][key]) for arm in line)}" * is_matched
    return listed([line[0]["title"], held_text(line[0], key), trained])


def _means_along(
    arms: Sequence[Row], label: str, values: Sequence[JsonValue], lines: Sequence[tuple[str, Sequence[Row]]]
) -> Figure:
    """A line has a title, and means whose `x` is one of the values."""
    figure, axes, places = _start(label, values, "Top-1 accuracy (%)")
    styles, entries = styles_of(arms), []
    for title, means in lines:
        style = styles[means[0]["arm"]]
        spots = ((places[values.index(row["x"])], row["top1"], row["top1_std"] or 0) for row in means)
        across, top1, spread = zip(*spots, strict=True)
        axes.errorbar(across, top1, spread, elinewidth=0.7, **style.keywords())
        entries.append((marked(title, (mark for row in means for mark in row["marks"])), style))
    return with_legend(figure, entries)


def _start(x_label: str, values: Sequence[JsonValue], y_label: str) -> tuple[Figure, Axes, list[float]]:
    """Put a tick at each value, and also return their places."""
    figure, axes = start_plot(fitted([x_label], _AXIS_INCHES - 0.3)[0], y_label)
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


def _best_trials(arm: Row, key: str, values: Sequence[JsonValue]) -> list[float]:
    """Return, for each value, the best score over the other searched keys."""
    trials = list(zip(arm["listing"].arm.settings, arm["listing"].trials, strict=True))
    return [
        max((t.result.top1 for s, t in trials if t and t.result and s.values[key] == value), default=np.nan)
        for value in values
    ]


def _search_plot(study: Study, arms: Sequence[Row], key: str, values: Sequence[JsonValue]) -> Iterator[Plot]:
    every = [(arm, _best_trials(arm, key, values)) for arm in arms]
    lines = [(arm, scores) for arm, scores in every if np.isfinite(scores).any()]
    if len(values) < 2 or sum(np.isfinite(scores).sum() for _, scores in lines) < 2:
        return
    figure, axes, places = _start(_axis_label(key), values, "Validation top-1 (%)")
    styles = styles_of(arms)
    for arm, scores in lines:
        style = styles[arm["arm"]]
        axes.plot(places, scores, **style.keywords())
        if arm["chosen_values"]:
            best = values.index(arm["chosen_values"][key])
            axes.plot(places[best], scores[best], color=style.colour, marker=style.marker, markersize=6)
    caption = (
        f"The search: accuracy on validation images against {key_text(key)}. A large filled marker is the "
        "choice, and a trial that diverged or has not ended has no point."
    )
    caption += " Each point is the best over the other searched keys." * (len(study.searched) > 1)
    yield Plot(f"search {key}", caption, with_legend(figure, entries_of([arm for arm, _ in lines], styles)))
