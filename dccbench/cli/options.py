"""Arguments that several commands share."""

from collections.abc import Callable
from enum import StrEnum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from dccbench.cli.console import reserve_stdout
from dccbench.spec import presets
from dccbench.spec.options import DeviceType
from dccbench.spec.request import RunRequest

DEFAULT_OUT = Path(presets.DEFAULT_OUT)


class DeviceName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def device_type(name: DeviceName | None) -> DeviceType | None:
    return None if name is None else "cuda" if name is DeviceName.cuda else "cpu"


def _run_flag(key: str) -> Any:
    """Return typer's annotation for a field of `RunRequest`, which checks the value and holds the default."""
    (spelling, flag), annotation = RunRequest.flag(key), RunRequest.model_fields[key].annotation
    kinds = (annotation, *get_args(annotation))
    kind = list[str] if flag.repeats else next((each for each in (bool, int, float) if each in kinds), str)
    name = f"--{spelling}/--no-{spelling}" if kind is bool else f"--{spelling}"
    return Annotated[kind | None, Option(name, metavar=flag.metavar, help=flag.help)]


def with_run_flags(*keys: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show typer these flags of `run`, or else all of them, in place of the command's `**options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        *own, _ = signature(command).parameters.values()
        shared = [
            Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=_run_flag(key))
            for key in keys or [key for key in RunRequest.model_fields if key != "suite"]
        ]
        vars(command)["__signature__"] = Signature([*own, *shared])
        return command

    return decorate


SuiteName = Annotated[
    str, Argument(metavar="SUITE", help="A bundled suite, a TOML file, or a record in DIR/studies to extend.")
]
Folder = Annotated[Path, Argument(metavar="DIR", help="The folder that was passed to --out.")]
Data = Annotated[str | None, Option(metavar="PATH", help=RunRequest.flag("data")[1].help)]
Device = Annotated[DeviceName | None, Option(help=RunRequest.flag("device")[1].help)]
Workers = Annotated[int | None, Option(min=0, max=256, metavar="N", help=RunRequest.flag("workers")[1].help)]
Slurm = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Change a key of the profile.")]
Json = Annotated[bool, Option("--json", callback=reserve_stdout, help="Print JSON alone.")]
