"""Arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from dccbench.spec.options import DeviceType

DEFAULT_OUT = Path("outputs")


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
Out = Annotated[Path, Option(metavar="DIR", help="Where runs/ and tables/ go.")]
Models = Annotated[str | None, Option(metavar="A,B", help="Bundled names, timm names or model files.")]
Seeds = Annotated[str | None, Option(metavar="0,1", help="Seeds, in place of the suite's.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the budget for every model.")
]
Init = Annotated[
    Path | None,
    Option(metavar="PATH", help="Fine-tune from a run folder, an output folder or a checkpoint file."),
]
Device = Annotated[DeviceName | None, Option(help="By default, a GPU if there is one.")]
Workers = Annotated[
    int | None, Option(min=0, max=256, metavar="N", help="Loader processes. They never change a result.")
]
Threads = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="CPU threads for each rank.")]
MicroBatch = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Images in one forward pass. The global batch is accumulated."),
]
Compile = Annotated[
    bool | None, Option("--compile/--no-compile", help="torch.compile. By default, on a GPU only.")
]
CudaGraph = Annotated[
    bool | None,
    Option(
        "--cuda-graph/--no-cuda-graph",
        help="Launch each step's passes as one CUDA graph. By default, on a GPU at up to 64 px.",
    ),
]
CheckpointMinutes = Annotated[
    float | None, Option(min=0, max=1e6, metavar="M", help="Time between checkpoints.")
]
Json = Annotated[bool, Option("--json", help="Print JSON alone.")]
