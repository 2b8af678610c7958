"""`dccbench eval`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dccbench.cli import options as o
from dccbench.cli.console import command_line, print_grid, print_json
from dccbench.cli.data import counting
from dccbench.errors import InputError

if TYPE_CHECKING:
    from dccbench.analysis.class_order import ClassOrder
    from dccbench.analysis.load import TrainedModel
    from dccbench.analysis.score_runs import ScoredRun
    from dccbench.training.evaluation import Score

log = logging.getLogger(__name__)


def evaluate(
    subject: Annotated[str, Argument(metavar="MODEL|RUN_FOLDER|DIR")],
    data: Annotated[str, Option(metavar="PATH", help="The data set whose held-out split is scored.")],
    pretrained: Annotated[bool, Option("--pretrained", help="Fetch timm's weights for MODEL.")] = False,
    checkpoint: Annotated[Path | None, Option(metavar="FILE", help="Weights for MODEL.")] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME", help="Which of a checkpoint's sets to score, such as model_ema.")
    ] = None,
    size: Annotated[
        int | None,
        Option(
            min=1, max=4096, metavar="PX", help="The input size for a checkpoint, if not the model's own."
        ),
    ] = None,
    class_order: Annotated[
        str | None,
        Option(
            metavar="ORDER",
            help="The order of the outputs: names, wordnet, stored, text, natural, or a file of class names.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="The model file of a run with its own mixer. Repeat it for several."),
    ] = None,
    device: o.Device = None,
    workers: o.Workers = None,
    as_json: o.Json = False,
) -> None:
    """Score a run, a checkpoint file or a pretrained timm model; or every run in DIR, keeping the scores."""
    if pretrained and checkpoint:
        raise InputError("give either --pretrained or --checkpoint FILE.")
    if size and not checkpoint:
        raise InputError("--size goes with --checkpoint FILE. Other weights have a size of their own.")
    if weights and not checkpoint:
        raise InputError("--weights goes with --checkpoint FILE, and names one of the sets in that file.")
    if model and (pretrained or checkpoint):
        raise InputError("--model goes with a run folder. Here, give the model file as MODEL.")
    if not (pretrained or checkpoint or Path(subject).is_dir()):
        raise InputError(
            f"{subject} is not a run folder. For a model, add --pretrained or --checkpoint FILE."
        )

    import torch

    from dccbench.analysis import load
    from dccbench.analysis.score import Scorer
    from dccbench.analysis.score_runs import finished_runs, score_runs
    from dccbench.runtime.hardware import choose_device

    chosen = torch.device(choose_device(o.device_type(device)))
    if pretrained:
        trained = load.from_pretrained(subject)
    elif checkpoint:
        trained = load.from_checkpoint(subject, checkpoint, size, weights)
    elif not Path(subject, "runs").is_dir():
        trained = load.from_run(Path(subject), model[-1] if model else None)
    else:
        runs = finished_runs(Path(subject))
        scorer = Scorer.open(data, class_order, chosen, workers, [run.spec.data for run in runs])
        with counting("images scored") as on_progress:
            scored = score_runs(runs, scorer, model or (), command_line(), on_progress)
        _print_runs(subject, scored, as_json)
        return
    scorer = Scorer.open(data, class_order, chosen, workers, [trained.data] if trained.data else [])
    with counting("images scored") as on_progress:
        score, order = scorer.score(trained, on_progress)
    _print_score(trained, score, order, as_json)


def _print_score(trained: "TrainedModel", score: "Score", order: "ClassOrder", as_json: bool) -> None:
    if not as_json:
        others = (
            f" (for {' or '.join(trained.other_weights)}, use --weights)" if trained.other_weights else ""
        )
        log.info("Weights: %s%s", trained.weights, others)
        log.info("Class order: %s", order)
        print(f"top-1 {score.top1:.2f}, top-5 {score.top5:.2f} on {score.evaluated:,} images")
        return
    framing = trained.preprocessing.framing
    print_json(
        {
            "top1": score.top1,
            "top5": score.top5,
            "evaluated": score.evaluated,
            "weights": trained.weights,
            "other_weights": trained.other_weights,
            "class_order": order.name,
            "precision": trained.precision,
            "preprocessing": {
                "input_size": framing.shape,
                "crop_share": framing.centre_share,
                "crop_mode": framing.mode,
                "interpolation": framing.interpolation,
                "mean": trained.preprocessing.mean,
                "std": trained.preprocessing.std,
            },
        }
    )


def _print_runs(out: str, scored: list["ScoredRun"], as_json: bool) -> None:
    keys = {"data", "fingerprint", "top1", "top5", "evaluated", "class_order", "precision"}
    rows: list[dict[str, Any]] = [
        {"run": each.run.folder.name, "model": each.run.spec.model.name, "seed": each.run.spec.seed}
        | each.scores.model_dump(include=keys)
        | {"skipped": each.skipped}
        for each in scored
        if each.scores
    ]
    if as_json:
        print_json(rows)
    elif rows:
        cells = [
            [
                row["run"],
                f"{row['top1']:.2f}",
                f"{row['top5']:.2f}",
                f"{row['evaluated']:,}",
                row["class_order"],
                "earlier" if row["skipped"] else "now",
            ]
            for row in rows
        ]
        print_grid(
            ["Run", "Top-1", "Top-5", "Images", "Class order", "Scored"], cells, ["Top-1", "Top-5", "Images"]
        )
        log.info("The scores are kept with the runs. `dccbench tables %s` adds them to the tables.", out)
    # Runs often share a problem, such as classes that are not the test set's.
    if problems := {each.problem: each.run.folder.name for each in scored if not each.scores}:
        for problem, name in problems.items():
            log.warning("%s: %s", name, problem)
        raise InputError(f"{len(scored) - len(rows)} of {len(scored)} runs could not be scored.")
