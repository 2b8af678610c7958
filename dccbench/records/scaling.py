"""A scaling sweep as it is stored."""

from collections.abc import Iterator
from datetime import datetime
from itertools import product
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dccbench.records.formats import Code, CountCaveats, Hardware, Record, Stored, now
from dccbench.records.privacy import PortableText
from dccbench.spec.budget import Precision
from dccbench.spec.model import Arguments, ModelSpec

# The name of one of the paper's mixers, or of the model that a mixer was taken from.
Mixer = str
Scope = Literal["mixer", "model"]
Mode = Literal["forward", "forward_backward"]
# "failed" is an error of the mixer's own. "crashed" is a point that twice took the process down with it.
Limit = Literal["out_of_memory", "out_of_time", "failed", "crashed"]
# How a limit is known: the point was run, or it was skipped for one of two reasons.
Basis = Literal["observed", "predicted", "smaller_size_failed"]
# "wall" is the time until a pass has finished. "device" is the sum of its GPU kernels' times.
Clock = Literal["wall", "device"]

# A mixer, a scope, a mode and a token count.
Place = tuple[Mixer, Scope, Mode, int]

RIVAL: Mixer = "attention"
NAIVE: Mixer = "attention_naive"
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


class Subject(Record):
    """A mixer that a sweep times. The model gives its name, label and arguments, and `Network` its size."""

    model: ModelSpec
    scopes: tuple[Scope, ...] = SCOPES
    # When it joined a sweep that had already begun.
    added: datetime | None = None

    @property
    def name(self) -> Mixer:
        return self.model.name


def paper_subjects(network: Network) -> tuple[Subject, ...]:
    """Every sweep has these. Version 1 had no others and did not list them, so they must stay as they are."""

    def model(name: str, label: str, architecture: str, arguments: Arguments) -> ModelSpec:
        return ModelSpec(name=name, label=label, architecture=architecture, arguments=arguments)

    dcc: Arguments = {"reduction": network.reduction}
    return (
        # This one takes the fastest back end for each size, so its curve has steps.
        Subject(model=model("dcc", "DCC", "dccnet", dcc)),
        Subject(model=model("dcc_fft", "DCC by FFT", "dccnet", dcc | {"backend": "fft"}), scopes=("mixer",)),
        Subject(model=model("global_filter", "Global filter", "gfnet", {})),
        Subject(model=model(RIVAL, "Fused attention", "attention", {"heads": network.heads})),
        Subject(model=model(NAIVE, "Naive attention", "attention", {"heads": network.heads})),
    )


PAPER_MIXERS = tuple(subject.name for subject in paper_subjects(Network()))


class Settings(Record):
    quick: bool
    # The sides of the square token grids, smallest first.
    sides: tuple[PositiveInt, ...] = Field(min_length=1)
    batch: PositiveInt
    precision: Precision
    mixer_forward_time_limit_s: PositiveFloat
    time_limit_s: PositiveFloat
    # None on a GPU, whose own memory is the limit.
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
    # The error, for a point that failed.
    reason: PortableText = ""


class SweepPoint(CountCaveats):
    mixer: Mixer
    scope: Scope
    mode: Mode
    tokens: PositiveInt
    # Of a forward pass of one image, whatever the mode. A user's mixer has none where it did not run.
    macs: NonNegativeInt | None
    # Empty for all but DCC and the global filter, and for a point that was not measured.
    backend: str = ""
    measured: Measurement | None = None
    overrun: Overrun | None = None

    @property
    def place(self) -> Place:
        return self.mixer, self.scope, self.mode, self.tokens

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.measured is None) == (self.overrun is None):
            raise ValueError("a point has either a measurement or an overrun")
        return self


class Scaling(Stored):
    """Written again after every point, so a sweep that was stopped keeps what it had."""

    FILE_NAME = "scaling.json"

    format_version: int = 3
    started: datetime = Field(default_factory=now)
    command: tuple[PortableText, ...]
    code: Code
    libraries: dict[str, str]
    hardware: Hardware
    settings: Settings
    subjects: tuple[Subject, ...]
    points: tuple[SweepPoint, ...] = ()
    # The point being measured, once for each launch that began it and neither ended it nor stopped in order.
    underway: tuple[Place, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        if "subjects" in values:
            return values
        return values | {"subjects": paper_subjects(Settings.model_validate(values["settings"]).network)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not {RIVAL, *(point.mixer for point in self.points)} <= set(self.mixers()):
            raise ValueError("a mixer is missing from its subjects")
        return self

    def mixers(self, scope: Scope = "mixer") -> list[Mixer]:
        return [subject.name for subject in self.subjects if scope in subject.scopes]

    def subject(self, mixer: Mixer) -> Subject:
        return next(subject for subject in self.subjects if subject.name == mixer)

    def label(self, mixer: Mixer) -> str:
        label = self.subject(mixer).model.label
        is_shared = sum(subject.model.label == label for subject in self.subjects) > 1
        return f"{label} ({mixer})" if is_shared else label

    def places(self) -> Iterator[Place]:
        """The mixers take turns at each size, so that a change in the machine's load falls on them alike."""
        for scope, mode, side in product(SCOPES, MODES, self.settings.sides):
            yield from ((mixer, scope, mode, side**2) for mixer in self.mixers(scope))

    def missing(self) -> list[Place]:
        done = {point.place for point in self.points}
        return [place for place in self.places() if place not in done]

    @property
    def planned(self) -> int:
        return len(list(self.places()))

    @property
    def finished(self) -> bool:
        return not self.missing()

    def series(self, mixer: Mixer, scope: Scope, mode: Mode) -> list[SweepPoint]:
        """Return one curve's points, smallest first."""
        own = (p for p in self.points if (p.mixer, p.scope, p.mode) == (mixer, scope, mode))
        return sorted(own, key=lambda point: point.tokens)
