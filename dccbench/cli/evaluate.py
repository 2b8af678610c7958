"""`dccbench eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dccbench.cli import options as o
from dccbench.cli.console import print_json
from dccbench.cli.data import counting
from dccbench.errors import InputError


def evaluate(
    subject: Annotated[str, Argument(metavar="MODEL|RUN_FOLDER")],
    data: Annotated[str, Option(metavar="PATH", help="The data set whose held-out split is scored.")],
    pretrained: Annotated[bool, Option("--pretrained", help="Fetch timm's weights for MODEL.")] = False,
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="Weights for MODEL.")] = None,
    size: Annotated[
        int | None,
        Option(
            min=1, max=4096, metavar="PX", help="The input size for a checkpoint, if not the model's own."
        ),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="FILE", help="The model file of a run with its own mixer.")
    ] = None,
    device: o.Device = None,
    workers: o.Workers = None,
    as_json: o.Json = False,
) -> None:
    """Score a finished run, a checkpoint file or a pretrained timm model."""
    if pretrained and checkpoint:
        raise InputError("give either --pretrained or --checkpoint FILE.")
    if size and not checkpoint:
        raise InputError("--size goes with --checkpoint FILE. Other weights have a size of their own.")
    if model and (pretrained or checkpoint):
        raise InputError("--model goes with a run folder. Here, give the model file as MODEL.")
    if not (pretrained or checkpoint or Path(subject).is_dir()):
        raise InputError(
            f"{subject} is not a run folder. For a model, add --pretrained or --checkpoint FILE."
        )

    import torch

    from dccbench.analysis import load, score
    from dccbench.runtime.hardware import choose_device

    chosen = torch.device(choose_device(o.device_type(device)))
    if pretrained:
        loaded = load.from_pretrained(subject)
    elif checkpoint:
        loaded = load.from_checkpoint(subject, checkpoint, size)
    else:
        loaded = load.from_run(Path(subject), model)
    with counting("images scored") as on_progress:
        result = score.score(loaded, data, chosen, workers, on_progress)
    if not as_json:
        print(f"top-1 {result.top1:.2f}, top-5 {result.top5:.2f} on {result.evaluated:,} images")
        return
    framing = loaded.preprocessing.framing
    preprocessing = {
        "input_size": framing.shape,
        "crop_share": framing.centre_share,
        "crop_mode": framing.mode,
        "interpolation": framing.interpolation,
        "mean": loaded.preprocessing.mean,
        "std": loaded.preprocessing.std,
    }
    scores = {"top1": result.top1, "top5": result.top5, "evaluated": result.evaluated}
    print_json(scores | {"precision": loaded.precision, "preprocessing": preprocessing})
