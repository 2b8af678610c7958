"""A sweep's further figures: some mixers, with a panel for each scope and mode."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import product

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import ScaledTranslation

from dccbench.records.scaling import MODES, NAIVE, RIVAL, SCOPES, Limit, Mixer, Mode, Overrun, Scaling, Scope
from dccbench.report.figures.scaling_lines import Curve, SweepLines, draw_laws, fit_height, frame
from dccbench.report.figures.series import BLACK, GREY
from dccbench.report.figures.style import add_legend, start_figure
from dccbench.report.scaling.curves import Quantity, curve, race
from dccbench.report.scaling.words import LIMIT_NAMES, MODE_NAMES, SCOPE_NAMES

_AXIS_LABELS: dict[Quantity, str] = {
    "time": "Time for a batch (ms)",
    "memory": "Peak memory (MiB)",
    "macs": "GMACs for an image",
}
_LIMIT_MARKERS: dict[Limit, str] = {"out_of_memory": "X", "out_of_time": "D", "failed": "s", "crashed": "P"}


def cost_figure(
    record: Scaling, mixers: Sequence[Mixer], quantity: Quantity, modes: Sequence[Mode]
) -> Figure:
    figure, lines = start_figure(len(modes), len(SCOPES)), SweepLines(record)
    # MACs are the same on every back end.
    mixers = [mixer for mixer in mixers if (mixer, quantity) != ("dcc_fft", "macs")]
    limits: set[Limit] = set()
    for axes, scope, mode in _panels(figure, modes):
        frame(axes, record, _AXIS_LABELS[quantity], room=0.18)
        scale = 1e-9 if quantity == "macs" else 1
        curves = {
            mixer: {n: value * scale for n, value in curve(record, mixer, scope, mode, quantity).items()}
            for mixer in mixers
            if mixer in record.mixers(scope)
        }
        for mixer, values in curves.items():
            axes.add_line(lines.line(mixer, values))
            if quantity == "time":
                lines.draw_quartiles(axes, mixer, scope, mode)
        lowest = curves.get("dcc") or min(filter(None, curves.values()), key=_first_value, default={})
        laws = draw_laws(
            axes, dict.fromkeys(("N", "N log N"), lowest), {"N²": curves.get(NAIVE, curves[RIVAL])}
        )
        for name, end in laws.items():
            axes.annotate(name, end, xytext=(3, 0), textcoords="offset points", color=GREY, va="center")
        overruns = set() if quantity == "macs" else _mark_overruns(axes, lines, list(curves), scope, mode)
        fit_height(axes, room=0.13 if overruns else 0)
        limits |= overruns
    noted = {point.mixer for point in record.points if point.macs_note and quantity == "macs"}
    return _finish(figure, lines, mixers, limits, noted)


def speedup_figure(record: Scaling, mixers: Sequence[Mixer]) -> Figure:
    figure, lines = start_figure(len(MODES), len(SCOPES)), SweepLines(record)
    mixers = [mixer for mixer in mixers if mixer != RIVAL]
    for axes, scope, mode in _panels(figure, MODES):
        frame(axes, record, "Speed-up over fused attention")
        axes.axhline(1, color=lines.styles[RIVAL].colour)
        for mixer in mixers:
            if result := race(record, mixer, scope, mode):
                axes.add_line(lines.line(mixer, dict(zip(result.tokens, result.speedups, strict=True))))
        fit_height(axes)
    return _finish(figure, lines, mixers, set())


def _first_value(values: Curve) -> float:
    return values[min(values)]


def _panels(figure: Figure, modes: Sequence[Mode]) -> Iterator[tuple[Axes, Scope, Mode]]:
    for letter, axes, (mode, scope) in zip("abcd", figure.axes, product(modes, SCOPES), strict=False):
        axes.set_title(f"({letter}) {SCOPE_NAMES[scope].capitalize()}, {MODE_NAMES[mode]}")
        yield axes, scope, mode


def _mark_overruns(
    axes: Axes, lines: SweepLines, mixers: Sequence[Mixer], scope: Scope, mode: Mode
) -> set[Limit]:
    """Mark each curve's first overrun of each kind along the top, where it cannot be read as a value."""
    by_size: dict[int, list[tuple[Mixer, Overrun]]] = defaultdict(list)
    for mixer in mixers:
        points = reversed(lines.record.series(mixer, scope, mode))
        first = {point.overrun.limit: (point.tokens, point.overrun) for point in points if point.overrun}
        for tokens, overrun in first.values():
            by_size[tokens].append((mixer, overrun))
    if by_size:
        axes.add_artist(Rectangle((0, 0.91), 1, 0.09, transform=axes.transAxes, color="#F0F0F0", zorder=2))
    for tokens, overruns in by_size.items():
        for place, (mixer, overrun) in enumerate(overruns):
            aside_inches = 0.09 * (place - (len(overruns) - 1) / 2)
            aside = ScaledTranslation(aside_inches, 0, axes.figure.dpi_scale_trans)
            mark = _mark(overrun.limit, lines.styles[mixer].colour, filled=overrun.basis == "observed")
            mark.set(data=([tokens], [0.955]), transform=axes.get_xaxis_transform() + aside, clip_on=False)
            axes.add_artist(mark)
    return {overrun.limit for overruns in by_size.values() for _, overrun in overruns}


def _mark(limit: Limit, colour: str, *, filled: bool) -> Line2D:
    return Line2D(
        [],
        [],
        label=f"First {LIMIT_NAMES[limit]}{' (hollow: predicted)' if limit.startswith('out_of') else ''}",
        color=colour,
        linestyle="none",
        marker=_LIMIT_MARKERS[limit],
        markersize=5 if limit == "out_of_memory" else 3.8,
        markerfacecolor=colour if filled else "none",
        markeredgewidth=0.6,
        zorder=3,
    )


def _finish(
    figure: Figure,
    lines: SweepLines,
    mixers: Sequence[Mixer],
    limits: set[Limit],
    noted: Collection[Mixer] = (),
) -> Figure:
    entries = [(lines.record.label(m) + "*" * (m in noted), lines.line(m, {})) for m in mixers]
    marks = [_mark(limit, BLACK, filled=True) for limit in sorted(limits)]
    return add_legend(figure, [*entries, *((str(mark.get_label()), mark) for mark in marks)])
