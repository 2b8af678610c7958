"""A sweep's figures, and what their captions must say."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dccbench.records.scaling import MODES, PAPER_MIXERS, RIVAL, SCOPES, Mixer, Mode, Scaling, Scope
from dccbench.report.figures.scaling_lines import SweepLines, draw_laws, fit_height, frame
from dccbench.report.figures.scaling_panels import cost_figure, speedup_figure
from dccbench.report.figures.series import GREY
from dccbench.report.figures.style import AXIS_INCHES, Plot, fitted, height_inches, start_figure
from dccbench.report.scaling.curves import curve, is_custom, mixer_groups
from dccbench.report.scaling.words import MODE_NAMES, SCOPE_NAMES, conditions_text, overrun_text, sizes_text

# Beside fused attention. More lines cannot be told apart.
MOST_OTHERS = 6
_LABEL_INCHES, _LABEL_GAP_INCHES = 0.8, 0.04
_LAWS = "Dotted lines are reference slopes."
_LIMITS = "The grey strip marks the first size that a mixer could not run."


def scaling_plots(record: Scaling) -> Iterator[Plot]:
    """Return those with more than one point. Use this inside `house_style`."""
    main = [mixer for mixer in record.mixers() if mixer in ("dcc", RIVAL) or is_custom(record, mixer)]
    main = main if main[1:] else record.mixers()
    if _has_points(record, main, ["mixer"], ["forward"]):
        said = [
            f"Time of one mixer's forward pass against the number of tokens, on {conditions_text(record)}.",
            f"Points are medians, with a bar where the quartiles reach past the marker. {_LAWS}",
            *_overruns(record, main),
            *_missing(record, main, ["mixer"], ["forward"]),
        ]
        yield Plot("scaling_time", " ".join(said), _main_figure(record, main))
    for number, mixers in enumerate(mixer_groups(record, MOST_OTHERS), start=1):
        if _has_points(record, mixers, SCOPES, MODES):
            yield from _panel_plots(record, mixers, f"-{number}" * (number > 1))


def _panel_plots(record: Scaling, mixers: Sequence[Mixer], part: str) -> Iterator[Plot]:
    on, missing = f"on {conditions_text(record)}.", list(_missing(record, mixers, SCOPES, MODES))
    points = [point for point in record.points if point.mixer in mixers]
    rest = " ".join([on, _LAWS, *[_LIMITS] * any(point.overrun for point in points), *missing])
    time, memory = (f"{what} against the number of tokens, {rest}" for what in ("Time", "Peak memory"))
    yield Plot(f"scaling_time_all{part}", time, cost_figure(record, mixers, "time", MODES))
    yield Plot(f"scaling_memory{part}", memory, cost_figure(record, mixers, "memory", MODES))
    said = [f"MACs against the number of tokens, at width {record.settings.network.width}.", _LAWS]
    said += ["* The count is incomplete or declared: see the table."] * any(each.macs_note for each in points)
    said += _missing(record, mixers, SCOPES, ["forward"])
    yield Plot(f"scaling_macs{part}", " ".join(said), cost_figure(record, mixers, "macs", ["forward"]))
    said = [f"Speed relative to fused attention, {on} Above 1, a mixer is the faster.", *missing]
    yield Plot(f"scaling_speedup{part}", " ".join(said), speedup_figure(record, mixers))


def _has_points(
    record: Scaling, mixers: Sequence[Mixer], scopes: Sequence[Scope], modes: Sequence[Mode]
) -> bool:
    return sum(len(curve(record, *each, "time")) for each in product(mixers, scopes, modes)) > 1


def _overruns(record: Scaling, mixers: Sequence[Mixer]) -> Iterator[str]:
    for mixer in mixers:
        points = record.series(mixer, "mixer", "forward")
        for limit, run in groupby(points, key=lambda point: point.overrun and point.overrun.limit):
            first, *_ = stretch = list(run)
            if limit and first.overrun:
                sizes = sizes_text(tuple(point.tokens for point in stretch))
                yield f"{record.label(mixer)} at {sizes} tokens: {overrun_text(first.overrun)}."


def _missing(
    record: Scaling, mixers: Sequence[Mixer], scopes: Sequence[Scope], modes: Sequence[Mode]
) -> Iterator[str]:
    """What a sweep that was stopped lacks in these panels."""
    places = [p for p in record.missing() if p[0] in mixers and p[1] in scopes and p[2] in modes]
    gaps = []
    for (scope, mode), own in groupby(places, key=lambda place: place[1:3]):
        names, _, _, tokens = zip(*own, strict=True)
        who = ", ".join(map(record.label, dict.fromkeys(names)))
        sizes = sizes_text(tuple(sorted(set(tokens))))
        gaps.append(f"{who} at {sizes} tokens ({SCOPE_NAMES[scope]}, {MODE_NAMES[mode]})")
    if gaps:
        count = f"{len(places)} point{'s were' if len(places) > 1 else ' was'}"
        yield f"{count} not measured: {'; '.join(gaps)}."


def _main_figure(record: Scaling, mixers: Sequence[Mixer]) -> Figure:
    figure, lines = start_figure(), SweepLines(record)
    (axes,) = figure.axes
    frame(axes, record, "Forward time (ms)", most_ticks=3)
    curves = {mixer: own for mixer in mixers if (own := curve(record, mixer, "mixer", "forward", "time"))}
    for mixer, values in curves.items():
        line = axes.add_line(lines.line(mixer, values))
        # A user's mixer often lies on one of the paper's, which then shows on both sides of it.
        line.set(**({"linewidth": 1.8, "markersize": 4} if mixer in PAPER_MIXERS else {"markersize": 8}))
        lines.draw_quartiles(axes, mixer, "mixer", "forward")
    laws = draw_laws(axes, {"N log N": curves.get("dcc", {})}, {"N²": curves.get(RIVAL, {})})
    fit_height(axes)
    names = fitted([record.label(mixer) for mixer in curves], _LABEL_INCHES)
    ends = [
        (name, lines.styles[mixer].colour, *max(values.items()))
        for name, (mixer, values) in zip(names, curves.items(), strict=True)
    ]
    panel = _label_ends(axes, [*ends, *((name, GREY, *end) for name, end in laws.items())])
    figure.set_figheight(panel + AXIS_INCHES)
    return figure


def _label_ends(axes: Axes, ends: Sequence[tuple[str, str, float, float]]) -> float:
    """Write each name in its colour beside its line's end, clear of the others. Return the panel's inches."""
    ends = sorted(ends, key=lambda end: end[3])
    sizes = [height_inches(name) + _LABEL_GAP_INCHES for name, *_ in ends]
    panel = max(2.1, sum(sizes))
    to_panel = axes.transScale + axes.transLimits
    spots = [to_panel.transform(end[2:]) for end in ends]
    heights = _spread([panel * y for _, y in spots], sizes, panel)
    for (name, colour, *_), (x, y), height in zip(ends, spots, heights, strict=True):
        axes.text(1.05, height / panel, name, color=colour, va="center", transform=axes.transAxes)
        if x < 0.9 or abs(height - panel * y) > 0.03:
            leader = [x + 0.025, 1.04], [y, height / panel]
            axes.plot(*leader, color="#AAAAAA", linewidth=0.4, transform=axes.transAxes, clip_on=False)
    return panel


def _spread(wanted: Sequence[float], sizes: Sequence[float], room: float) -> list[float]:
    """Move these rising centres apart: up from the floor, then down from the ceiling."""
    centres, floor, ceiling = [], 0.0, room
    for centre, size in zip(wanted, sizes, strict=True):
        centres.append(max(centre, floor + size / 2))
        floor = centres[-1] + size / 2
    for place in reversed(range(len(centres))):
        centres[place] = min(centres[place], ceiling - sizes[place] / 2)
        ceiling = centres[place] - sizes[place] / 2
    return centres
