"""What every plot of a sweep is made of: log-log axes, the mixers' lines and the reference slopes."""

import math
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from dccbench.records.scaling import NAIVE, Mixer, Mode, Scaling, Scope
from dccbench.report.figures.series import CUSTOM_STYLE, GREY, USUAL_STYLES, distinct_styles
from dccbench.report.scaling.curves import is_custom
from dccbench.report.scaling.growth import LAWS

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


def frame(axes: Axes, record: Scaling, y_label: str, *, most_ticks: int = 5, room: float = 0) -> None:
    """`room` is the share of the axis to add on the right."""
    tokens = [side**2 for side in record.settings.sides]
    axes.set(xscale="log", yscale="log", xlabel="Tokens, N", ylabel=y_label)
    span = max(tokens[-1] / tokens[0], 2)
    axes.set_xlim(tokens[0] / span**0.04, tokens[-1] * span ** (0.03 + room))
    ticks = tokens[:: math.ceil((len(tokens) - 1) / (most_ticks - 1)) or 1]
    axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
    axes.minorticks_off()  # drawing them takes longer than all the rest


def fit_height(axes: Axes, room: float = 0) -> None:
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


def draw_laws(
    axes: Axes, under: Mapping[str, Curve], over: Mapping[str, Curve]
) -> dict[str, tuple[float, float]]:
    """Draw each named law beside a curve, from its middle on. Return where each ends."""
    ends = {}
    for name, values in {**under, **over}.items():
        tokens = list(values)[(len(values) - 1) // 2 :]
        if len(tokens) < 2:
            continue
        law = LAWS[name]
        ratios = [values[count] / law(count) for count in tokens]
        factor = 3 * max(ratios) if name in over else (0.2 if name == "N" else 0.45) * min(ratios)
        heights = [factor * law(count) for count in tokens]
        axes.plot(tokens, heights, color=GREY, linewidth=0.7, linestyle=":", label=name)
        ends[name] = (float(tokens[-1]), heights[-1])
    return ends
