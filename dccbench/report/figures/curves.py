"""A study's learning curves: means over finished seeds, and each unfinished run by itself."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from dccbench.records.migrations import learning_curve
from dccbench.records.status import run_status
from dccbench.report.figures.series import entries_of, styles_of, with_legend
from dccbench.report.figures.style import LineStyle, Plot, start_plot
from dccbench.report.rows import Row, grouped
from dccbench.report.words import listed

MARKERS_ON_A_LINE = 5
# Beyond this ratio of highest to lowest, one diverged run would flatten the others on a linear axis.
LOG_AXIS_RATIO = 30

_LINE_STYLES: dict[str, LineStyle] = {"finished": "-", "running": "--", "stopped": ":", "failed": "-."}
# By the field of a curve's point: the plot's name, its axis and its caption.
_MAIN = {
    "top1": ("top1", "Top-1 accuracy (%)", "Held-out accuracy at each evaluation."),
    "loss": ("loss", "Training loss", "Mean training loss since the point before."),
}
_DIAGNOSTIC = {
    "held_out_loss": ("held-out-loss", "Held-out loss", "Held-out loss."),
    "grad_norm": ("grad-norm", "Gradient norm", "Gradient norm before clipping."),
    "lr": ("lr", "Learning rate", "The learning rate."),
    "images_per_second": ("speed", "Images a second", "Training speed, on each run's own hardware."),
}
_UNBOUNDED = ("loss", "held_out_loss", "grad_norm")


def curve_plots(arms: Sequence[Row], *, diagnostics: bool) -> Iterator[Plot]:
    curves: list[Row] = [
        {"arm": arm, "seed": run.spec.seed, "state": run_status(run).state, "points": learning_curve(run)}
        for arm in arms
        # A wheel does not hold their curves.
        if not arm["is_borrowed"]
        for run in (*arm["finished_runs"], *arm["unfinished_runs"])
    ]
    # The first release's runs have a point an epoch, which is too few for a diagnosis.
    is_logged = any(point.images_per_second or point.grad_norm for each in curves for point in each["points"])
    kinds = _MAIN | _DIAGNOSTIC if diagnostics and is_logged else _MAIN
    for field, (name, label, caption) in kinds.items():
        shown = [
            curve | {"steps": tuple(own), "values": list(own.values())}
            for curve in curves
            if (own := {p.step: value for p in curve["points"] if (value := getattr(p, field)) is not None})
        ]
        if any(curve["steps"][1:] for curve in shown):
            figure = _draw(arms, shown, label, is_unbounded=field in _UNBOUNDED)
            yield Plot(f"curves-{name}", caption + _key(shown), figure, field in _DIAGNOSTIC)


def _key(curves: Sequence[Row]) -> str:
    """Return the sentences that explain the lines."""
    others = [c for c in curves if c["state"] != "finished"]
    names = listed(f"{c['arm']['full_title']} seed {c['seed']} ({c['state']})" for c in others)
    means = " Solid lines are means over finished seeds, and bands span the seeds."
    return means * (len(others) < len(curves)) + f" Unfinished runs end in a filled marker: {names}." * bool(
        names
    )


def _draw(arms: Sequence[Row], curves: Sequence[Row], label: str, *, is_unbounded: bool) -> Figure:
    figure, axes = start_plot("Epoch", label)
    styles = styles_of(arms)
    # Only seeds that were logged at the same steps share a line. Otherwise it would jump between seeds.
    placed = (c | {"line": (c["arm"]["arm"], c["state"] == "finished" or str(c["seed"]))} for c in curves)
    for (_, steps), own in grouped(placed, "line", "steps").items():
        arm, state, seeds = own[0]["arm"], own[0]["state"], [curve["values"] for curve in own]
        epochs, style = np.array(steps) / arm["spec"].steps_per_epoch, styles[arm["arm"]]
        spacing = max(1, len(steps) // MARKERS_ON_A_LINE) if state == "finished" else len(steps)
        axes.plot(
            epochs,
            np.mean(seeds, axis=0),
            linestyle=_LINE_STYLES[state],
            linewidth=0.9,
            markevery=slice(None, None, -spacing),
            **style.keywords("none" if state == "finished" else style.colour),
        )
        if len(seeds) > 1:
            low, high = np.min(seeds, axis=0), np.max(seeds, axis=0)
            axes.fill_between(epochs, low, high, color=style.colour, alpha=0.15, linewidth=0)
    if is_unbounded and axes.dataLim.ymax > LOG_AXIS_RATIO * axes.dataLim.ymin > 0:
        axes.set_yscale("log")
        is_wide = axes.dataLim.ymax > 1000 * axes.dataLim.ymin
        # The default labels need mathtext, which is off.
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1,) if is_wide else (1, 3), numticks=8), major_formatter="{x:g}"
        )
        axes.minorticks_off()
    axes.set_xlim(left=0)
    states = {curve["state"] for curve in curves}
    drawn = {curve["arm"]["arm"]: curve["arm"] for curve in curves}
    lines = {state: line for state, line in _LINE_STYLES.items() if state in states}
    return with_legend(
        figure, entries_of(list(drawn.values()), styles), {} if states == {"finished"} else lines
    )
