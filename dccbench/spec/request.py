"""What a call or a command line asked for, checked before anything slow begins."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from dccbench.spec.budget import MAX_IMAGE_SIZE
from dccbench.spec.files import Items, Spec, SpecT, validate
from dccbench.spec.options import DEFAULT_CHECKPOINT_MINUTES, DeviceType, Options
from dccbench.spec.passed import as_reference
from dccbench.spec.presets import DEFAULT_OUT
from dccbench.spec.suite import Suite, load_suite


def _plain(value: Any) -> Any:
    """Callers hold paths, ranges, and NumPy's or pandas' numbers and arrays."""
    if isinstance(value, str):
        return str(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not callable(value):
        return list(map(_plain, value))
    return as_reference(value)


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


class Request(Spec):
    """The arguments that `run` and `submit` share, each named as its flag is."""

    suite: str
    data: str | None = None
    out: str = DEFAULT_OUT
    models: Items[str] | None = None
    seeds: str | None = None
    budget: Annotated[Items[str], BeforeValidator(as_settings)] = ()
    grid: Annotated[Items[str], BeforeValidator(as_settings)] = ()
    search: Annotated[Items[str], BeforeValidator(as_settings)] = ()
    init: str | None = None
    device: DeviceType | None = None
    jobs: int | None = Field(default=None, ge=0, le=256)
    workers: int | None = Field(default=None, ge=0, le=256)
    threads: int | None = Field(default=None, ge=1, le=1024)
    micro_batch: int | None = Field(default=None, ge=1)
    compile: bool | None = None
    cuda_graph: bool | None = None
    checkpoint_minutes: float | None = Field(default=None, ge=0, le=1e6)
    eval_every: float = Field(default=1.0, gt=0, le=1e6)

    @field_validator("models", mode="before")
    @classmethod
    def _split(cls, models: object) -> object:
        return models.split(",") if isinstance(models, str) else models

    @field_validator("seeds", mode="before")
    @classmethod
    def _join(cls, seeds: object) -> str:
        return ",".join(map(str, seeds if isinstance(seeds, list) else [seeds]))

    @field_validator("eval_every")
    @classmethod
    def _whole_above_one(cls, epochs: float) -> float:
        if epochs > 1 and epochs % 1:
            raise ValueError("give a share of an epoch, such as 0.25, or a whole number of epochs")
        return epochs

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser()

    def load_suite(self) -> Suite:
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

    def options(
        self, suite: Suite, device: DeviceType, checkpoint_minutes: float = DEFAULT_CHECKPOINT_MINUTES
    ) -> Options:
        defaults = {"device": device, "threads": suite.cpu_threads, "checkpoint_minutes": checkpoint_minutes}
        return Options.model_validate(
            defaults | self.model_dump(include=set(Options.model_fields), exclude_none=True)
        )

    def command(self, name: str, *own_flags: str) -> list[str]:
        """Return the command line that asks for the same, for the runs' records."""
        words = ["dccbench", name, self.suite, *own_flags]
        for key, value in self.model_dump(exclude={"suite"}, exclude_defaults=True).items():
            flag = "set" if key == "budget" else key.replace("_", "-")
            if key in ("budget", "grid", "search"):
                words += [word for setting in value for word in (f"--{flag}", setting)]
            elif isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}", ",".join(value) if key == "models" else str(value)]
        return words
