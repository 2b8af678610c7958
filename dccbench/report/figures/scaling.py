"""A sweep on log-log axes, with reference slopes and the sizes that overran a limit."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import product

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from dccbench.records.scaling import (
    MODES,
    NAIVE,
    PAPER_MIXERS,
    RIVAL,
    SCOPES,
    Limit,
    Mixer,
    Mode,
    Overrun,
    Scaling,
    Scope,
)
from dccbench.report.figures.style import (
    BLACK,
    GREY,
    INDIGO,
    ORANGE,
    PINK,
    SKY,
    TEAL,
    WINE,
    Look,
    house_style,
    look_of,
    shorten,
)
from dccbench.report.scaling.curves import Quantity, curve, race
from dccbench.report.scaling.growth import LAWS
from dccbench.report.scaling.words import LIMIT_NAMES, MODE_NAMES, SCOPE_NAMES, conditions_text

_WIDTH_INCHES = 7.0
_AXIS_LABELS: dict[Quantity, str] = {
    "time": "Time for a batch (ms)",
    "memory": "Peak memory (MiB)",
    "macs": "GMACs for an image",
}
_LIMIT_MARKERS: dict[Limit, str] = {"out_of_memory": "X", "out_of_time": "D", "failed": "s", "crashed": "P"}
_SPARE_COLOURS = (ORANGE, PINK, INDIGO, WINE, TEAL, BLACK, GREY)
_LEGEND_ROW_INCHES = 0.18
# The curves come in two close pairs. The second of each is dashed and hollow, so that both show.
_HOLLOW: tuple[Mixer, ...] = ("global_filter", NAIVE)


def scaling_figures(record: Scaling) -> dict[str, Figure]:
    """Return the plots by file name. Save them inside `house_style`."""
    with house_style():
        return {
            "scaling_time": _cost_figure(record, "time", MODES),
            "scaling_memory": _cost_figure(record, "memory", MODES),
            "scaling_macs": _cost_figure(record, "macs", ["forward"]),
            "scaling_speedup": _speedup_figure(record),
        }


def _cost_figure(record: Scaling, quantity: Quantity, modes: Sequence[Mode]) -> Figure:
    figure = Figure(figsize=(_WIDTH_INCHES, 0.8 + 2.5 * len(modes)))
    grid = figure.subplots(len(modes), len(SCOPES), squeeze=False)
    # MACs are the same on every back end.
    mixers = [mixer for mixer in record.mixers() if (mixer, quantity) != ("dcc_fft", "macs")]
    limits: set[Limit] = set()
    for axes, (mode, scope) in zip(grid.flat, product(modes, SCOPES), strict=True):
        _frame(axes, record, scope, mode, _AXIS_LABELS[quantity])
        scale = 1e-9 if quantity == "macs" else 1
        curves = {
            mixer: {n: value * scale for n, value in curve(record, mixer, scope, mode, quantity).items()}
            for mixer in mixers
            if mixer in record.mixers(scope)
        }
        for mixer, values in curves.items():
            axes.add_line(_line(record, mixer, list(values), list(values.values())))
            if quantity == "time":
                _draw_quartiles(axes, record, mixer, scope, mode)
        _draw_laws(axes, curves["dcc"], curves[NAIVE])
        _fit_height(axes)
        if quantity != "macs":
            limits |= _mark_overruns(axes, record, scope, mode)
    noted = {point.mixer for point in record.points if point.macs_note and quantity == "macs"}
    _finish(figure, record, mixers, limits, noted)
    return figure


def _speedup_figure(record: Scaling) -> Figure:
    figure = Figure(figsize=(_WIDTH_INCHES, 5.8))
    grid = figure.subplots(len(MODES), len(SCOPES), squeeze=False)
    mixers = [mixer for mixer in record.mixers() if mixer != RIVAL]
    for axes, (mode, scope) in zip(grid.flat, product(MODES, SCOPES), strict=True):
        _frame(axes, record, scope, mode, "Speed-up over fused attention")
        axes.axhline(1, color=look_of(RIVAL).colour, linewidth=1)
        for mixer in mixers:
            if result := race(record, mixer, scope, mode):
                axes.add_line(_line(record, mixer, result.tokens, result.speedups))
        _fit_height(axes)
    _finish(figure, record, mixers, set())
    return figure


def _frame(axes: Axes, record: Scaling, scope: Scope, mode: Mode, y_label: str) -> None:
    tokens = [side**2 for side in record.settings.sides]
    axes.set(xscale="log", yscale="log", xlabel="Tokens, N", ylabel=y_label)
    axes.set_title(f"{SCOPE_NAMES[scope].capitalize()}, {MODE_NAMES[mode]}")
    # The margin on the right holds the reference slopes' names.
    axes.set_xlim(tokens[0] / 1.25, tokens[-1] * max(1.25, (tokens[-1] / tokens[0]) ** 0.2))
    ticks = tokens[::2] if len(tokens) > 5 else tokens
    axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
    axes.minorticks_off()  # drawing them takes longer than all the rest


def _fit_height(axes: Axes) -> None:
    """Leave room at the top for the marks of overruns, and show at least a decade."""
    if not math.isfinite(axes.dataLim.ymax):
        axes.set_ylim(1, 10)
        axes.yaxis.set_major_locator(NullLocator())
        axes.text(0.5, 0.5, "Nothing was measured", transform=axes.transAxes, color=GREY, ha="center")
        return
    low, high = axes.dataLim.intervaly
    span = max(high / low, 10)
    axes.set_ylim(low / span**0.05, low * span**1.2)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 50 else (1,), numticks=12))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def _look(record: Scaling, mixer: Mixer) -> Look:
    """A model keeps the look that it has in other plots, unless an earlier curve here has its colour."""
    looks: dict[Mixer, Look] = {}
    for name in record.mixers():
        look = Look(SKY, ".") if name == "dcc_fft" else look_of(name)
        taken = {each.colour for each in looks.values()}
        colour = next((each for each in (look.colour, *_SPARE_COLOURS) if each not in taken), look.colour)
        looks[name] = Look(colour, look.marker)
    return looks[mixer]


def _line(record: Scaling, mixer: Mixer, tokens: Sequence[int] = (), values: Sequence[float] = ()) -> Line2D:
    look, hollow = _look(record, mixer), mixer in _HOLLOW
    return Line2D(
        tokens,
        values,
        color=look.colour,
        linewidth=1.2,
        linestyle="--" if hollow else "-",
        marker=look.marker,
        markersize=5.5 if hollow else 4,
        markerfacecolor="none" if hollow else look.colour,
        zorder=3,
    )


def _draw_quartiles(axes: Axes, record: Scaling, mixer: Mixer, scope: Scope, mode: Mode) -> None:
    for point in record.series(mixer, scope, mode):
        if point.measured:
            axes.vlines(point.tokens, point.measured.q1_ms, point.measured.q3_ms, _look(record, mixer).colour)


def _draw_laws(axes: Axes, fourier: dict[int, float], quadratic: dict[int, float]) -> None:
    """Draw N and N log N under DCC's curve, and N² over naive attention's, from the middle on."""
    for name, values, offset in (("N", fourier, 0.25), ("N log N", fourier, 0.55), ("N²", quadratic, 2.5)):
        tokens = list(values)[(len(values) - 1) // 2 :]
        if len(tokens) < 2:
            continue
        law = LAWS[name]
        factor = offset * (max if offset > 1 else min)(values[count] / law(count) for count in tokens)
        heights = [factor * law(count) for count in tokens]
        axes.plot(tokens, heights, color=GREY, linewidth=0.8, linestyle=":")
        axes.annotate(
            name,
            (tokens[-1], heights[-1]),
            xytext=(4, 0),
            textcoords="offset points",
            color=GREY,
            fontsize=7.5,
            va="center",
        )


def _mark_overruns(axes: Axes, record: Scaling, scope: Scope, mode: Mode) -> set[Limit]:
    """Mark each curve's first overrun of each kind along the top, where it cannot be read as a value."""
    by_size: dict[int, list[tuple[Mixer, Overrun]]] = defaultdict(list)
    for mixer in record.mixers(scope):
        points = reversed(record.series(mixer, scope, mode))
        first = {point.overrun.limit: (point.tokens, point.overrun) for point in points if point.overrun}
        for tokens, overrun in first.values():
            by_size[tokens].append((mixer, overrun))
    if by_size:
        axes.add_artist(Rectangle((0, 0.91), 1, 0.09, transform=axes.transAxes, color="#F0F0F0", zorder=2))
    for tokens, overruns in by_size.items():
        for place, (mixer, overrun) in enumerate(overruns):
            aside_inches = 0.09 * (place - (len(overruns) - 1) / 2)
            aside = ScaledTranslation(aside_inches, 0, axes.figure.dpi_scale_trans)
            mark = _mark(overrun.limit, _look(record, mixer).colour, filled=overrun.basis == "observed")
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
        markersize=6 if limit == "out_of_memory" else 4.5,
        markerfacecolor=colour if filled else "none",
        markeredgewidth=0.8,
        zorder=3,
    )


def _finish(
    figure: Figure,
    record: Scaling,
    mixers: Sequence[Mixer],
    limits: set[Limit],
    noted: Collection[Mixer] = (),
) -> None:
    marks = [_mark(limit, BLACK, filled=True) for limit in sorted(limits)]
    labels = [shorten(record.label(mixer), 30) + ("*" if mixer in noted else "") for mixer in mixers]
    labels += [str(mark.get_label()) for mark in marks]
    has_others = len(record.subjects) > len(PAPER_MIXERS)
    columns = 3 if limits or has_others else len(mixers)
    handles = [*(_line(record, mixer) for mixer in mixers), *marks]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, fontsize=8)
    if has_others:
        figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * (len(labels) // columns - 1))
    note = "\n* The count is incomplete or declared: see the table." if noted else ""
    figure.suptitle(conditions_text(record) + note, fontsize=8.5, color=GREY, wrap=True)
