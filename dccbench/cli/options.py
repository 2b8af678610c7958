"""Arguments that several commands share."""

from collections.abc import Callable
from enum import StrEnum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dccbench.spec import presets

if TYPE_CHECKING:
    from dccbench.spec.options import DeviceType

DEFAULT_OUT = Path(presets.DEFAULT_OUT)


class DeviceName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def device_type(name: DeviceName | None) -> "DeviceType | None":
    return None if name is None else "cuda" if name is DeviceName.cuda else "cpu"


SuiteName = Annotated[str, Argument(metavar="SUITE", help="A bundled suite, or a TOML file.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="The folder that was passed to --out.")]
Data = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Class folders, Kaggle's ImageNet, the ILSVRC2012 tars, Hugging Face parquet, "
        "WebDataset shards, CIFAR's archive, a pack, or 'digits'.",
    ),
]
Device = Annotated[DeviceName | None, Option(help="By default, a GPU if there is one.")]
Workers = Annotated[
    int | None, Option(min=0, max=256, metavar="N", help="Loader processes. They never change a result.")
]
Json = Annotated[bool, Option("--json", help="Print JSON alone.")]

# By the keyword that each has in the Python API, which holds their defaults and checks their values.
_RUN_OPTIONS = {
    "data": Data,
    "out": Annotated[str, Option(metavar="DIR", help="Where runs/ and tables/ go.")],
    "models": Annotated[str | None, Option(metavar="A,B", help="Bundled names, timm names or model files.")],
    "seeds": Annotated[str | None, Option(metavar="0,1", help="Seeds, in place of the suite's.")],
    "budget": Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the budget for every model.")
    ],
    "grid": Annotated[
        list[str] | None,
        Option(metavar="KEY=V1,V2", help="Run every model at each value of a budget key or model argument."),
    ],
    "search": Annotated[
        list[str] | None,
        Option(metavar="lr=V1,V2", help="Give every model these trials, and train its best on validation."),
    ],
    "init": Annotated[
        str | None,
        Option(
            metavar="PATH|pretrained",
            help="Fine-tune from a run folder, an output folder, a checkpoint file, "
            "or each model's published ImageNet weights.",
        ),
    ],
    "device": Device,
    "jobs": Annotated[
        int | None,
        Option(
            metavar="N", help="Runs at once, each in its own process. By default, 1. With 0, in this process."
        ),
    ],
    "workers": Workers,
    "threads": Annotated[int | None, Option(metavar="N", help="CPU threads for each rank.")],
    "micro_batch": Annotated[
        int | None, Option(metavar="N", help="Images in one forward pass. The global batch is accumulated.")
    ],
    "compile": Annotated[
        bool | None, Option("--compile/--no-compile", help="torch.compile. By default, on a GPU only.")
    ],
    "cuda_graph": Annotated[
        bool | None,
        Option(
            "--cuda-graph/--no-cuda-graph",
            help="Launch each step's passes as one CUDA graph. By default, on a GPU at up to 64 px.",
        ),
    ],
    "checkpoint_minutes": Annotated[float | None, Option(metavar="M", help="Time between checkpoints.")],
    "eval_every": Annotated[
        float | None,
        Option(metavar="EPOCHS", help="Time between evaluations, such as 0.25 or 10. By default, 1."),
    ],
}


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the options of `run` and `submit` in place of the command's `**options`."""
    *own, _ = signature(command).parameters.values()
    defaults = {"out": presets.DEFAULT_OUT}
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=defaults.get(name), annotation=annotation)
        for name, annotation in _RUN_OPTIONS.items()
    ]
    vars(command)["__signature__"] = Signature([*own, *shared])
    return command
