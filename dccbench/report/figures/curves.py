"""A study's learning curves: means over finished seeds, and each unfinished run by itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from dccbench.records.curve import CurvePoint
from dccbench.records.folder import FolderState
from dccbench.report.figures.layout import lay_out, start_plot
from dccbench.report.figures.legend import draw_legend, entries_of, looks_in
from dccbench.report.figures.style import LineStyle, Plot
from dccbench.report.progress import learning_curve, state_of
from dccbench.report.stats.groups import Group
from dccbench.report.stats.studies import Study

MARKERS_ON_A_LINE = 5
# Beyond this ratio of highest to lowest, one diverged run would flatten the others on a linear axis.
LOG_AXIS_RATIO = 30

_LINE_STYLES: dict[FolderState, LineStyle] = {
    "finished": "-",
    "running": "--",
    "stopped": ":",
    "failed": "-.",
}


@dataclass(frozen=True)
class _Quantity:
    field: str
    name: str
    label: str
    caption: str
    unbounded: bool = False


# The first release's runs have a point an epoch, which is too few to be worth more than these two plots.
_OF_EVERY_RUN = (
    _Quantity("top1", "top1", "Top-1 accuracy (%)", "Held-out accuracy at each evaluation."),
    _Quantity("loss", "loss", "Training loss", "Mean training loss since the point before.", unbounded=True),
)
_OF_LOGGED_RUNS = (
    _Quantity("held_out_loss", "held-out-loss", "Held-out loss", "Held-out loss.", unbounded=True),
    _Quantity("grad_norm", "grad-norm", "Gradient norm", "Gradient norm before clipping.", unbounded=True),
    _Quantity("lr", "lr", "Learning rate", "The learning rate."),
    _Quantity("images_per_second", "speed", "Images a second", "Training speed, on each run's own hardware."),
)


@dataclass(frozen=True)
class _Curve:
    group: Group
    seed: int
    state: FolderState
    points: list[CurvePoint]


def curve_plots(study: Study) -> Iterator[Plot]:
    curves = [
        _Curve(group, run.spec.seed, state_of(run), points)
        for group in study.groups
        # A wheel does not hold their curves.
        if not group.is_published
        for run in (*group.finished, *group.unfinished)
        if (points := learning_curve(run))
    ]
    logged = any(point.images_per_second or point.grad_norm for curve in curves for point in curve.points)
    for quantity in (*_OF_EVERY_RUN, *(_OF_LOGGED_RUNS if logged else ())):
        shown = [curve for curve in curves if _values(curve, quantity)]
        if any(len(_values(curve, quantity)) > 1 for curve in shown):
            yield Plot(f"curves-{quantity.name}", _caption(quantity, shown), _draw(study, quantity, shown))


def _values(curve: _Curve, quantity: _Quantity) -> dict[int, float]:
    """By step."""
    return {p.step: value for p in curve.points if (value := getattr(p, quantity.field)) is not None}


def _caption(quantity: _Quantity, curves: Sequence[_Curve]) -> str:
    caption = quantity.caption
    if any(curve.state == "finished" for curve in curves):
        caption += " Solid lines are means over finished seeds, and bands span the seeds."
    if unfinished := [f"{c.group.title} seed {c.seed} ({c.state})" for c in curves if c.state != "finished"]:
        caption += f" Unfinished runs end in a filled marker: {', '.join(unfinished)}."
    return caption


def _draw(study: Study, quantity: _Quantity, curves: Sequence[_Curve]) -> Figure:
    # Only seeds that were logged at the same steps share a line. Otherwise it would jump between seeds.
    lines = defaultdict(list)
    for curve in curves:
        values = _values(curve, quantity)
        alone = None if curve.state == "finished" else curve.seed
        lines[curve.group, curve.state, alone, tuple(values)].append(list(values.values()))
    figure, axes = start_plot("Epoch", quantity.label)
    looks = looks_in(study)
    for (group, state, _, steps), seeds in lines.items():
        epochs, look = np.array(steps) / group.spec.steps_per_epoch, looks[group]
        spacing = max(1, len(steps) // MARKERS_ON_A_LINE) if state == "finished" else len(steps)
        axes.plot(
            epochs,
            np.mean(seeds, axis=0),
            color=look.colour,
            linestyle=_LINE_STYLES[state],
            linewidth=0.9,
            marker=look.marker,
            markerfacecolor="none" if state == "finished" else look.colour,
            markevery=slice(None, None, -spacing),
        )
        if len(seeds) > 1:
            low, high = np.min(seeds, axis=0), np.max(seeds, axis=0)
            axes.fill_between(epochs, low, high, color=look.colour, alpha=0.15, linewidth=0)
    if quantity.unbounded and axes.dataLim.ymax > LOG_AXIS_RATIO * axes.dataLim.ymin > 0:
        axes.set_yscale("log")
        is_wide = axes.dataLim.ymax > 1000 * axes.dataLim.ymin
        # The default labels need mathtext, which is off.
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1,) if is_wide else (1, 3), numticks=8), major_formatter="{x:g}"
        )
        axes.minorticks_off()
    axes.set_xlim(left=0)
    states = {curve.state for curve in curves}
    styles: dict[str, LineStyle] = {state: style for state, style in _LINE_STYLES.items() if state in states}
    groups = list(dict.fromkeys(curve.group for curve in curves))
    draw_legend(figure, entries_of(groups, looks), {} if states == {"finished"} else styles)
    return lay_out(figure)
