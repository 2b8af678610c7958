"""`dccbench eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dccbench.cli import options as o
from dccbench.cli.console import print_json
from dccbench.errors import InputError


def evaluate(
    subject: Annotated[str, Argument(metavar="MODEL|RUN_FOLDER")],
    data: Annotated[str, Option(metavar="PATH", help="The data set whose held-out split is scored.")],
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="Weights for MODEL.")] = None,
    size: Annotated[
        int | None, Option(min=1, max=4096, metavar="PX", help="The input size for MODEL. [default: 224]")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="FILE", help="The model file of a run with its own mixer.")
    ] = None,
    device: o.Device = None,
    workers: o.Workers = None,
    as_json: o.Json = False,
) -> None:
    """Score a finished run, or a model with a checkpoint file."""
    import torch

    from dccbench.cli.progress import make_bars
    from dccbench.training import score
    from dccbench.training.hardware import choose_device

    chosen = torch.device(choose_device(o.device_type(device)))
    if checkpoint and not model:
        loaded = score.from_checkpoint(subject, checkpoint, size or 224)
    elif Path(subject).is_dir() and not checkpoint and not size:
        loaded = score.from_run(Path(subject), model)
    else:
        raise InputError(
            "give a run folder, or a model with --checkpoint FILE. "
            "--size is for the second, --model for the first."
        )
    with make_bars() as bars:
        bar = bars.add_task("images", total=None)
        result = score.score(
            loaded, data, chosen, workers, lambda done, total: bars.update(bar, advance=done, total=total)
        )
    if as_json:
        print_json(asdict(result))
    else:
        print(f"top-1 {result.top1:.2f}, top-5 {result.top5:.2f} on {result.evaluated:,} images")
