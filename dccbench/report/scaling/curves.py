"""A sweep's curves: which of their points are fitted, and how each compares with fused attention."""

from dataclasses import dataclass
from typing import Literal

from dccbench.records.scaling import PAPER_MIXERS, RIVAL, Mixer, Mode, Scaling, Scope
from dccbench.report.scaling.growth import MIN_POINTS, Crossover, Growth, fit_growth, last_crossover
from dccbench.spec.model import load_model
from dccbench.spec.presets import bundled

Quantity = Literal["time", "memory", "macs"]

# Fixed costs and attention's projections rule the small sizes, and the claim is about the large ones.
_FITTED_SIZES = 5


@dataclass(frozen=True)
class Race:
    """A mixer against fused attention, at each size where both were timed."""

    tokens: tuple[int, ...]
    # Attention's time over the mixer's.
    speedups: tuple[float, ...]
    # True where the two interquartile ranges overlap, so that neither is called the faster.
    level: tuple[bool, ...]

    @property
    def crossover(self) -> Crossover | None:
        """None unless each is clearly the faster somewhere."""
        clear = [place for place, is_level in enumerate(self.level) if not is_level]
        if len({self.speedups[place] > 1 for place in clear}) < 2:
            return None
        return last_crossover(self.tokens[: clear[-1] + 1], self.speedups)


def is_custom(record: Scaling, mixer: Mixer) -> bool:
    """Whether it is the user's own. Their model file may share a bundled model's name."""
    if mixer in PAPER_MIXERS:
        return False
    identity = record.subject(mixer).model.identity()
    image_size = record.settings.sides[0] * record.settings.network.patch_size
    return mixer not in bundled("model") or identity != load_model(mixer, image_size).identity()


def mixer_groups(record: Scaling, most_others: int) -> list[list[Mixer]]:
    """Return the paper's mixers, and then the others a few at a time. Each group has fused attention."""
    papers = [mixer for mixer in record.mixers() if mixer in PAPER_MIXERS]
    others = [mixer for mixer in record.mixers() if mixer not in PAPER_MIXERS]
    groups = [[*others[at : at + most_others], RIVAL] for at in range(0, len(others), most_others)]
    return [papers, *groups] if papers[1:] or not groups else groups


def curve(record: Scaling, mixer: Mixer, scope: Scope, mode: Mode, quantity: Quantity) -> dict[int, float]:
    """Return the values that exist, by token count."""
    points = record.series(mixer, scope, mode)
    if quantity == "macs":
        return {point.tokens: point.macs for point in points if point.macs}
    field = "median_ms" if quantity == "time" else "peak_mib"
    return {p.tokens: value for p in points if p.measured and (value := getattr(p.measured, field))}


def is_undercounted(record: Scaling, mixer: Mixer, scope: Scope) -> bool:
    return any(point.uncounted or point.elementwise_ops for point in record.series(mixer, scope, "forward"))


def fit_curve(record: Scaling, mixer: Mixer, scope: Scope, mode: Mode, quantity: Quantity) -> Growth | None:
    """Fit the largest sizes. A change of back end is a step in the curve, so keep to the last if possible."""
    values = curve(record, mixer, scope, mode, quantity)
    points = [point for point in record.series(mixer, scope, mode) if point.tokens in values][-_FITTED_SIZES:]
    backends: tuple[str, ...] = ()
    if quantity != "macs":
        alike = [point for point in points if point.backend == points[-1].backend]
        points = alike if len(alike) >= MIN_POINTS else points
        backends = tuple(dict.fromkeys(point.backend for point in points if point.backend))
    tokens = [point.tokens for point in points]
    return fit_growth(tokens, [values[count] for count in tokens], backends)


def race(record: Scaling, mixer: Mixer, scope: Scope, mode: Mode) -> Race | None:
    own, rival = (
        {point.tokens: point.measured for point in record.series(name, scope, mode) if point.measured}
        for name in (mixer, RIVAL)
    )
    tokens = tuple(count for count in own if count in rival)
    speedups = tuple(rival[n].median_ms / own[n].median_ms for n in tokens)
    level = tuple(own[n].q1_ms <= rival[n].q3_ms and rival[n].q1_ms <= own[n].q3_ms for n in tokens)
    return Race(tokens, speedups, level) if tokens else None
