"""A sweep's figures: some mixers on log-log axes, with a panel for each scope and mode."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from dccbench.records.scaling import MODES, NAIVE, RIVAL, SCOPES, Limit, Mixer, Mode, Overrun, Scaling, Scope
from dccbench.report.figures.series import BLACK, CUSTOM_STYLE, GREY, USUAL_STYLES, distinct_styles
from dccbench.report.figures.style import add_legend, start_figure
from dccbench.report.scaling.curves import Quantity, curve, is_custom, race
from dccbench.report.scaling.growth import LAWS
from dccbench.report.scaling.words import MODE_NAMES, SCOPE_NAMES

_AXIS_LABELS: dict[Quantity, str] = {
    "time": "Time for a batch (ms)",
    "memory": "Peak memory (MiB)",
    "macs": "GMACs for an image",
}
_LIMIT_MARKERS: dict[Limit, str] = {"out_of_memory": "X", "out_of_time": "D", "failed": "s", "crashed": "P"}

# A value for each token count.
Curve = Mapping[int, float]


class SweepLines:
    """A mixer looks the same in every plot of a sweep."""

    def __init__(self, record: Scaling) -> None:
        self.record, mixers = record, record.mixers()
        own = [mixer for mixer in mixers if is_custom(record, mixer)]
        wishes = [CUSTOM_STYLE if mixer in own else USUAL_STYLES.get(mixer) for mixer in mixers]
        self.styles = dict(zip(mixers, distinct_styles(wishes), strict=True))
        # These may lie on another line. They are hollow, and dashed out of step, so that all of them show.
        self._dashes = dict.fromkeys(("global_filter", NAIVE), (3.0, 2.0))
        self._dashes |= {mixer: (2.0 + place, 2.0 + 1.5 * place) for place, mixer in enumerate(own)}

    def line(self, mixer: Mixer, values: Curve) -> Line2D:
        style, dashes = self.styles[mixer], self._dashes.get(mixer)
        return Line2D(
            list(values),
            list(values.values()),
            label=mixer,
            color=style.colour,
            linestyle=(0, dashes) if dashes else "-",
            marker=style.marker,
            markersize=5.5 if dashes else 3.2,
            markerfacecolor="none" if dashes else style.colour,
            markeredgewidth=0.6,
            zorder=3,
        )

    def draw_quartiles(self, axes: Axes, mixer: Mixer, scope: Scope, mode: Mode) -> None:
        tokens, times = list[float](), list[float]()
        for point in self.record.series(mixer, scope, mode):
            if point.measured:
                tokens += [point.tokens] * 3
                times += [point.measured.q1_ms, point.measured.q3_ms, math.nan]
        axes.add_line(Line2D(tokens, times, color=self.styles[mixer].colour, linewidth=0.8))


def cost_figure(
    record: Scaling,
    mixers: Sequence[Mixer],
    quantity: Quantity,
    scopes: Sequence[Scope],
    modes: Sequence[Mode],
) -> Figure:
    figure, lines = start_figure(len(modes), len(scopes)), SweepLines(record)
    # MACs are the same on every back end.
    mixers = [mixer for mixer in mixers if (mixer, quantity) != ("dcc_fft", "macs")]
    limits: set[Limit] = set()
    for axes, scope, mode in _panels(figure, record, scopes, modes, _AXIS_LABELS[quantity], room=0.18):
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
        lowest = curves.get("dcc") or min(filter(None, curves.values()), key=lambda c: c[min(c)], default={})
        _draw_law(axes, "N", lowest, 0.2)
        _draw_law(axes, "N log N", lowest, 0.45)
        _draw_law(axes, "N²", curves.get(NAIVE, curves[RIVAL]), 3)
        overruns = set() if quantity == "macs" else _mark_overruns(axes, lines, list(curves), scope, mode)
        _fit_height(axes, room=0.13 if overruns else 0)
        limits |= overruns
    noted = {point.mixer for point in record.points if point.macs_note and quantity == "macs"}
    return _finish(figure, lines, mixers, limits, noted)


def speedup_figure(record: Scaling, mixers: Sequence[Mixer]) -> Figure:
    figure, lines = start_figure(len(MODES), len(SCOPES)), SweepLines(record)
    mixers = [mixer for mixer in mixers if mixer != RIVAL]
    for axes, scope, mode in _panels(figure, record, SCOPES, MODES, "Speed-up over fused attention"):
        axes.axhline(1, color=lines.styles[RIVAL].colour)
        for mixer in mixers:
            if result := race(record, mixer, scope, mode):
                axes.add_line(lines.line(mixer, dict(zip(result.tokens, result.speedups, strict=True))))
        _fit_height(axes)
    return _finish(figure, lines, mixers, set())


def _panels(
    figure: Figure,
    record: Scaling,
    scopes: Sequence[Scope],
    modes: Sequence[Mode],
    y_label: str,
    room: float = 0,
) -> Iterator[tuple[Axes, Scope, Mode]]:
    """`room` is the share of each axis to add on the right."""
    tokens = [side**2 for side in record.settings.sides]
    span, ticks = max(tokens[-1] / tokens[0], 2), tokens[:: math.ceil((len(tokens) - 1) / 4) or 1]
    for letter, axes, (mode, scope) in zip("abcd", figure.axes, product(modes, scopes), strict=False):
        if figure.axes[1:]:
            axes.set_title(f"({letter}) {SCOPE_NAMES[scope].capitalize()}, {MODE_NAMES[mode]}")
        axes.set(xscale="log", yscale="log", xlabel="Tokens, N", ylabel=y_label)
        axes.set_xlim(tokens[0] / span**0.04, tokens[-1] * span ** (0.03 + room))
        axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
        axes.minorticks_off()  # drawing them takes longer than all the rest
        yield axes, scope, mode


def _fit_height(axes: Axes, room: float = 0) -> None:
    """Show at least a decade. `room` is the share of the axis to add at the top."""
    if not math.isfinite(axes.dataLim.ymax):
        axes.set_ylim(1, 10)
        axes.yaxis.set_major_locator(NullLocator())
        axes.text(0.5, 0.5, "Nothing was measured", transform=axes.transAxes, color=GREY, ha="center")
        return
    low, high = axes.dataLim.intervaly
    span = max(high / low, 10)
    axes.set_ylim(low / span**0.05, low * span ** (1.05 + room))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 50 else (1,), numticks=12))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def _draw_law(axes: Axes, name: str, values: Curve, factor: float) -> None:
    """Draw it from the curve's middle on, this many times above or below all of that part."""
    tokens, law = list(values)[(len(values) - 1) // 2 :], LAWS[name]
    if len(tokens) > 1:
        nearest = (max if factor > 1 else min)(values[count] / law(count) for count in tokens)
        heights = [factor * nearest * law(count) for count in tokens]
        axes.plot(tokens, heights, color=GREY, linewidth=0.7, linestyle=":", label=name)
        axes.annotate(
            name, (tokens[-1], heights[-1]), (3, 0), textcoords="offset points", color=GREY, va="center"
        )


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
        label=f"First {limit.replace('_', ' ')}" + " (hollow: predicted)" * limit.startswith("out_of"),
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
