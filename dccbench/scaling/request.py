"""A sweep as the user asked for it. It is plain data, so a SLURM job can be handed one."""

import math
from dataclasses import dataclass
from pathlib import Path

from dccbench.errors import InputError
from dccbench.records.formats import Code
from dccbench.records.scaling import PAPER_MIXERS, RIVAL, Network, Settings, Subject, paper_subjects
from dccbench.runtime.memory import MIB, free_bytes
from dccbench.scaling.store import check_folder
from dccbench.spec.budget import Precision
from dccbench.spec.model import HYBRID, WIDTH, ModelSpec, load_model
from dccbench.spec.options import DeviceType

# Each size has about twice the tokens of the last, and no side has a prime factor that slows an FFT.
_SIDES = (14, 20, 28, 40, 56, 80, 112, 160, 224)
_QUICK_TOKENS = 56**2
_MIN_TOKENS = _SIDES[0] ** 2

# Seconds for the mixer's forward pass, which is the headline and so gets more, then for anything else.
_QUICK_TIME_LIMITS_S = (20.0, 2.0)
_TIME_LIMITS_S: dict[DeviceType, tuple[float, float]] = {"cpu": (120.0, 5.0), "cuda": (120.0, 60.0)}
# One image would leave a GPU waiting on kernel launches for most of the sweep.
_BATCHES: dict[DeviceType, int] = {"cpu": 1, "cuda": 8}


def read_models(references: str) -> tuple[ModelSpec, ...]:
    """Return a model for each mixer that is named, from bundled names and model files with commas between."""
    image_size = _SIDES[0] * Network().patch_size
    named = dict.fromkeys(filter(None, map(str.strip, references.split(","))))
    models = tuple(mixer for reference in named for mixer in _mixers_of(load_model(reference, image_size)))
    if not models:
        raise InputError("--models names no model. Give bundled names or model files, or leave it out.")
    taken = set(PAPER_MIXERS)
    for model in models:
        if model.name in taken:
            raise InputError(f"--models: the sweep has another mixer named {model.name!r}. Rename the file.")
        taken.add(model.name)
    return models


def _mixers_of(model: ModelSpec) -> list[ModelSpec]:
    """A hybrid has several. A mixer that is in many stages is timed with its first stage's arguments."""
    if not model.has_shared_backbone or {model.architecture, *model.stage_mixers} <= {HYBRID, "no_mixer"}:
        raise InputError(
            f"--models: {model.name} has no mixer that stands alone. "
            "Give a model in the shared backbone, such as pooling_ti."
        )
    if not model.stage_mixers and not isinstance(model.arguments.get(WIDTH), list):
        return [model]
    from dccbench.models.mixers.registry import stage_models

    try:
        stages = stage_models(model)
    except ValueError as error:
        raise InputError(f"model {model.name}: {str(error).removesuffix('.')}.") from error
    mixers: dict[str, ModelSpec] = {}
    for stage in stages:
        if stage.architecture != "no_mixer":
            mixers.setdefault(stage.user_code.name if stage.user_code else stage.architecture, stage)
    if len(mixers) == 1:
        return [*mixers.values()]
    return [
        stage.model_copy(update={"name": f"{model.name}_{name}", "label": f"{model.label}: {name}"})
        for name, stage in mixers.items()
    ]


@dataclass(frozen=True)
class SweepRequest:
    """None leaves a choice to the machine that measures."""

    out: Path
    command: tuple[str, ...]
    code: Code
    quick: bool = False
    device: DeviceType | None = None
    precision: Precision | None = None
    batch: int | None = None
    threads: int | None = None
    max_tokens: int | None = None
    time_limit_s: float | None = None
    memory_limit_mib: int | None = None
    # Those whose mixers are timed beside the paper's.
    models: tuple[ModelSpec, ...] = ()
    # Whether to leave out the paper's mixers, but for fused attention.
    only: bool = False

    def subjects(self, network: Network) -> tuple[Subject, ...]:
        of_paper = (each for each in paper_subjects(network) if each.name == RIVAL or not self.only)
        return (*of_paper, *(Subject(model=model) for model in self.models))

    @property
    def sides(self) -> tuple[int, ...]:
        largest = self.max_tokens or (_QUICK_TOKENS if self.quick else _SIDES[-1] ** 2)
        return tuple(side for side in _SIDES if side**2 <= largest)

    def check(self) -> None:
        """Find the mistakes that show without the machine that measures."""
        if self.time_limit_s is not None and not 0 < self.time_limit_s < math.inf:
            raise InputError(f"--time-limit is {self.time_limit_s:g}. Give a number of seconds above 0.")
        if self.max_tokens is not None and self.max_tokens < _MIN_TOKENS:
            raise InputError(
                f"--max-tokens is {self.max_tokens}, but the smallest size is {_MIN_TOKENS}. Raise it."
            )
        if self.only and not self.models:
            raise InputError("--only times the models that are named. Add --models.")
        check_folder(self.out, quick=self.quick)

    def check_for(self, device: DeviceType) -> None:
        if device == "cuda" and self.memory_limit_mib:
            raise InputError("--memory-limit is for a CPU. A GPU's own memory is its limit: leave it out.")

    def settings(self, device: DeviceType, precision: Precision) -> Settings:
        self.check_for(device)
        headline_s, other_s = _QUICK_TIME_LIMITS_S if self.quick else _TIME_LIMITS_S[device]
        return Settings(
            quick=self.quick,
            sides=self.sides,
            batch=self.batch or _BATCHES[device],
            precision=precision,
            mixer_forward_time_limit_s=self.time_limit_s or headline_s,
            time_limit_s=self.time_limit_s or other_s,
            memory_limit_mib=self._memory_limit_mib() if device == "cpu" else None,
        )

    def _memory_limit_mib(self) -> int:
        free_mib = free_bytes() // MIB
        if self.memory_limit_mib and self.memory_limit_mib > free_mib:
            raise InputError(
                f"--memory-limit is {self.memory_limit_mib:,} MiB, but {free_mib:,} MiB is free. Lower it."
            )
        return self.memory_limit_mib or max(1, free_mib // 2)
