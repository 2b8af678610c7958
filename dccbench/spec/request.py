"""What a call or a command line asked for, checked before anything slow begins."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator

from dccbench.errors import InputError
from dccbench.spec.budget import MAX_IMAGE_SIZE
from dccbench.spec.files import Items, Spec, SpecT, validate
from dccbench.spec.options import DEFAULT_CHECKPOINT_MINUTES, DeviceType, Execution, Flag, Options
from dccbench.spec.presets import DEFAULT_OUT, STUDIES
from dccbench.spec.suite import Suite, load_suite
from dccbench.spec.suite_file import data_under


def _plain(value: Any) -> Any:
    """Callers hold paths, ranges, and NumPy's or pandas' numbers and arrays."""
    if isinstance(value, str):
        return str(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else repr(value)


def as_settings(settings: Any) -> Any:
    """Write a mapping as the KEY=VALUE texts of its flag, so that a call and its command mean the same."""
    if isinstance(settings, Mapping):
        return [f"{key}={_toml(value)}" for key, value in _plain(settings).items()]
    return [settings] if isinstance(settings, str) else settings


def from_keywords(spec_type: type[SpecT], function: str, /, **keywords: object) -> SpecT:
    """None means the default."""
    return validate(
        spec_type, {key: _plain(value) for key, value in keywords.items() if value is not None}, function
    )


class Counting(Spec):
    models: Items[str] = Field(min_length=1)
    size: int = Field(ge=1, le=MAX_IMAGE_SIZE)
    classes: int = Field(ge=1, le=100_000)
    out: str | None = None


_KeyValues = Annotated[Items[str], BeforeValidator(as_settings)]
_DATA_HELP = (
    "Class folders, Kaggle's ImageNet, the ILSVRC2012 tars, Hugging Face parquet, "
    "WebDataset shards, CIFAR's archive, a pack, or 'digits'."
)
_INIT_HELP = (
    "Fine-tune from a run folder, an output folder, a checkpoint file, "
    "or each model's published ImageNet weights."
)


class SuiteRequest(Spec):
    """Which runs are asked for."""

    suite: str
    data: Annotated[str | None, Flag("PATH", _DATA_HELP)] = None
    out: Annotated[str, Flag("DIR", f"Where runs/ and tables/ go. By default, {DEFAULT_OUT}.")] = DEFAULT_OUT
    models: Annotated[Items[str] | None, Flag("A,B", "Bundled names, timm names or model files.")] = None
    seeds: Annotated[str | None, Flag("0,1", "Seeds, in place of the suite's.")] = None
    budget: Annotated[
        _KeyValues, Flag("KEY=VALUE", "Change the budget for every model.", repeats=True, spelling="set")
    ] = ()
    grid: Annotated[
        _KeyValues,
        Flag("KEY=V1,V2", "Run every model at each value of a budget key or model argument.", repeats=True),
    ] = ()
    search: Annotated[
        _KeyValues,
        Flag("lr=V1,V2", "Give every model these trials, and train its best on validation.", repeats=True),
    ] = ()
    init: Annotated[str | None, Flag("PATH|pretrained", _INIT_HELP)] = None

    @field_validator("models", mode="before")
    @classmethod
    def _split(cls, models: object) -> object:
        return models.split(",") if isinstance(models, str) else models

    @field_validator("seeds", mode="before")
    @classmethod
    def _join(cls, seeds: object) -> str:
        return ",".join(map(str, seeds if isinstance(seeds, list) else [seeds]))

    @property
    def folder(self) -> Path:
        """A stored study goes on in its own folder."""
        studies = Path(self.suite).expanduser().parent
        if self.names_a_record and "out" not in self.model_fields_set and studies.resolve().name == STUDIES:
            return Path(os.path.normpath(studies / ".."))
        return Path(self.out).expanduser()

    @property
    def names_a_record(self) -> bool:
        return self.suite.lower().endswith(".json")

    def load_suite(self) -> Suite:
        if self.names_a_record:
            raise InputError(f"{self.suite}: only `run` and `submit` take a study's record. Give its suite.")
        return load_suite(
            self.suite,
            data=self.data,
            models=self.models,
            seeds=self.seeds,
            settings=self.budget,
            grid=self.grid,
            search=self.search,
            init=self.init,
        )


class RunRequest(Execution, SuiteRequest):
    """The arguments that `run` and `submit` share. The command line's flags are made from these fields."""

    device: Annotated[DeviceType | None, Flag("cpu|cuda", "By default, a GPU if there is one.")] = None
    jobs: Annotated[
        int | None,
        Field(ge=0, le=256),
        Flag("N", "Runs at once, each in its own process. By default, 1. With 0, in this process."),
    ] = None

    @classmethod
    def flag(cls, key: str) -> tuple[str, Flag]:
        """Return a field's name on the command line, without its dashes, and what else describes it."""
        (flag,) = (each for each in cls.model_fields[key].metadata if isinstance(each, Flag))
        return flag.spelling or key.replace("_", "-"), flag

    def options(
        self, suite: Suite, device: DeviceType, checkpoint_minutes: float = DEFAULT_CHECKPOINT_MINUTES
    ) -> Options:
        defaults = {"device": device, "threads": suite.cpu_threads, "checkpoint_minutes": checkpoint_minutes}
        given = self.model_dump(include=set(Options.model_fields), exclude_unset=True)
        return Options.model_validate(defaults | given)

    def command(self, name: str, *own_flags: str) -> list[str]:
        """Return the command line that asks for the same, for the runs' records."""
        words = ["dccbench", name, self.suite, *own_flags]
        for key, value in self.model_dump(exclude={"suite"}, exclude_unset=True).items():
            spelling, flag = self.flag(key)
            if isinstance(value, bool):
                words.append(f"--{spelling}" if value else f"--no-{spelling}")
            else:
                items = (
                    value if flag.repeats else [",".join(value) if isinstance(value, tuple) else str(value)]
                )
                words += [word for item in items for word in (f"--{spelling}", item)]
        return words


@dataclass(frozen=True)
class DoctorRequest:
    """It is plain data with absolute paths, so a SLURM job can be handed it."""

    suite: Suite | None
    data: str | None
    out: Path
    device: DeviceType | None = None
    # How many ranks the job has. None outside a job.
    job_ranks: int | None = None

    @classmethod
    def of(cls, suite: str | None, **keywords: object) -> Self:
        asked = from_keywords(SuiteRequest, "doctor", suite=suite or "", **keywords)
        if suite is not None:
            return cls(loaded := asked.load_suite(), loaded.data, asked.folder.resolve())
        if asked.models or asked.seeds or asked.budget or asked.init:
            raise InputError("--models, --seeds, --set and --init change a suite. Name one: doctor SUITE.")
        return cls(None, data_under(asked.data, Path.cwd()), asked.folder.resolve())
