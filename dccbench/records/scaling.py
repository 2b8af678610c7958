"""A scaling sweep as it is stored. docs/scaling.md describes each field."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dccbench.records.formats import Code, Hardware, Record, Stored, now
from dccbench.spec.budget import Precision

# "dcc" takes the fastest back end for each size, so its curve has steps. "dcc_fft" keeps to the paper's FFT.
Mixer = Literal["dcc", "dcc_fft", "global_filter", "attention", "attention_naive"]
Scope = Literal["mixer", "model"]
Mode = Literal["forward", "forward_backward"]
Limit = Literal["out_of_memory", "out_of_time"]
# How a limit is known: the point was run, or it was skipped for one of two reasons.
Basis = Literal["observed", "predicted", "smaller_size_failed"]
# "wall" is the time until a pass has finished. "device" is the sum of its GPU kernels' times.
Clock = Literal["wall", "device"]

MIXERS: dict[Scope, tuple[Mixer, ...]] = {
    "mixer": get_args(Mixer),
    "model": tuple(mixer for mixer in get_args(Mixer) if mixer != "dcc_fft"),
}
SCOPES: tuple[Scope, ...] = get_args(Scope)
MODES: tuple[Mode, ...] = get_args(Mode)


class Network(Record):
    """What every mixer shares. The defaults are DCCNet-Ti's, with heads 64 wide as in DeiT."""

    width: PositiveInt = 256
    depth: PositiveInt = 12
    patch_size: PositiveInt = 16
    mlp_ratio: PositiveInt = 4
    classes: PositiveInt = 1000
    reduction: PositiveInt = 16
    heads: PositiveInt = 4


class Settings(Record):
    quick: bool
    # The sides of the square token grids, smallest first.
    sides: tuple[PositiveInt, ...] = Field(min_length=1)
    batch: PositiveInt
    precision: Precision
    mixer_forward_time_limit_s: PositiveFloat
    time_limit_s: PositiveFloat
    # None on a GPU, where the card is the limit.
    memory_limit_mib: PositiveInt | None
    network: Network = Network()

    def time_limit_for(self, scope: Scope, mode: Mode) -> float:
        return self.mixer_forward_time_limit_s if (scope, mode) == ("mixer", "forward") else self.time_limit_s


class Measurement(Record):
    """For one pass of the whole batch."""

    median_ms: PositiveFloat
    q1_ms: PositiveFloat
    q3_ms: PositiveFloat
    samples: PositiveInt
    peak_mib: PositiveFloat
    clock: Clock = "wall"
    # Early records lack this: their input was in the sweep's precision.
    input_precision: Precision | None = None


class Overrun(Record):
    limit: Limit
    basis: Basis


class Point(Record):
    mixer: Mixer
    scope: Scope
    mode: Mode
    tokens: PositiveInt
    # Of a forward pass of one image, whatever the mode.
    macs: PositiveInt
    # Empty for attention, and for a point that was not measured.
    backend: str = ""
    measured: Measurement | None = None
    overrun: Overrun | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.measured is None) == (self.overrun is None):
            raise ValueError("a point has either a measurement or an overrun")
        return self


class Scaling(Stored):
    """Written again after every point, so a sweep that was stopped keeps what it had."""

    FILE_NAME = "scaling.json"

    started: datetime = Field(default_factory=now)
    command: tuple[str, ...]
    code: Code
    libraries: dict[str, str]
    hardware: Hardware
    settings: Settings
    points: tuple[Point, ...] = ()

    @property
    def planned(self) -> int:
        return sum(map(len, MIXERS.values())) * len(MODES) * len(self.settings.sides)

    @property
    def finished(self) -> bool:
        return len(self.points) >= self.planned

    def series(self, mixer: Mixer, scope: Scope, mode: Mode) -> list[Point]:
        """Return one curve's points, smallest first."""
        own = (p for p in self.points if (p.mixer, p.scope, p.mode) == (mixer, scope, mode))
        return sorted(own, key=lambda point: point.tokens)


def fullest_sweep(folders: Iterable[Path]) -> Scaling | None:
    """Return the sweep with the most measured points, or the first of equals. Sweeps are never merged."""
    sweeps = filter(None, map(Scaling.read, folders))
    return max(sweeps, key=lambda sweep: sum(1 for point in sweep.points if point.measured), default=None)
