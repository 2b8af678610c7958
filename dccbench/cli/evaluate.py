"""`dccbench eval`."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dccbench.cli import options as o
from dccbench.cli.console import command_line, print_grid, print_json
from dccbench.cli.data import counting
from dccbench.errors import InputError

if TYPE_CHECKING:
    from dccbench.analysis.load import TrainedModel
    from dccbench.analysis.score import ScoredModel, ScoringRequest
    from dccbench.analysis.score_runs import ScoredRun
    from dccbench.records.scores import PartScore, Scores

log = logging.getLogger(__name__)

_NUMERIC = ["Top-1", "Top-5", "Images"]


def evaluate(
    subjects: Annotated[list[str], Argument(metavar="MODEL...|RUN_FOLDER|DIR")],
    data: Annotated[
        str,
        Option(
            metavar="PATH", help="The data set whose held-out split is scored, or a folder of corruptions."
        ),
    ],
    pretrained: Annotated[bool, Option("--pretrained", help="Fetch timm's weights for each MODEL.")] = False,
    checkpoint: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Weights for MODEL. Repeat it, in the models' order.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="An output folder that keeps the models' scores for the tables."),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME", help="Which of a checkpoint's sets to score, such as model_ema.")
    ] = None,
    size: Annotated[
        int | None,
        Option(
            min=1,
            max=4096,
            metavar="PX",
            help="The input size, if not the model's own. A run keeps the score.",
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
        Option(metavar="FILE", help="The model file of a run with code of your own. Repeat it for several."),
    ] = None,
    device: o.Device = None,
    workers: o.Workers = None,
    as_json: o.Json = False,
) -> None:
    """Score pretrained models, checkpoint files, a run, or every run in DIR."""
    are_models = bool(pretrained or checkpoint)
    not_folders = [subject for subject in subjects if not Path(subject).is_dir()]
    if pretrained and checkpoint:
        raise InputError("give either --pretrained or --checkpoint FILE.")
    if checkpoint and len(checkpoint) != len(subjects):
        raise InputError("give one --checkpoint FILE for each MODEL, in the same order.")
    if size and pretrained:
        raise InputError(
            "--size goes with --checkpoint FILE or a run. Pretrained weights have a size of their own."
        )
    if weights and not checkpoint:
        raise InputError("--weights goes with --checkpoint FILE, and names one of the sets in that file.")
    if model and are_models:
        raise InputError("--model goes with a run folder. Here, give the model file as MODEL.")
    if not_folders and not are_models:
        raise InputError(
            f"{not_folders[0]} is not a run folder. For a model, add --pretrained or --checkpoint FILE."
        )
    if out and not are_models:
        raise InputError(
            "--out goes with --pretrained or --checkpoint. A run keeps its scores in its own folder."
        )

    import torch

    from dccbench.analysis import load
    from dccbench.analysis.score import ScoringRequest
    from dccbench.analysis.score_runs import score_run, score_runs
    from dccbench.records.folder import check_output_folder
    from dccbench.runtime import hardware

    if out:
        out = out.expanduser()
        out.mkdir(parents=True, exist_ok=True)
        check_output_folder(out)
    chosen = torch.device(hardware.choose_device(o.device_type(device)))
    workers = hardware.default_workers(chosen) if workers is None else workers
    request = ScoringRequest(
        data, class_order, chosen, workers, command_line(), partial(counting, "images scored")
    )
    if pretrained:
        loaders = [partial(load.from_pretrained, name) for name in subjects]
    elif checkpoint:
        pairs = zip(subjects, checkpoint, strict=True)
        loaders = [partial(load.from_checkpoint, name, file, size, weights) for name, file in pairs]
    elif len(subjects) == 1 and not Path(subjects[0], "runs").is_dir():
        trained, found = score_run(Path(subjects[0]), request, model[-1] if model else None, size)
        return _print_one(_describe(trained, found), found.scores, as_json)
    else:
        return _print_runs(*score_runs(list(map(Path, subjects)), request, model or [], size), as_json)
    return _score_models(list(zip(subjects, loaders, strict=True)), request, out, as_json)


def _score_models(
    loaders: Sequence[tuple[str, Callable[[], "TrainedModel"]]],
    request: "ScoringRequest",
    out: Path | None,
    as_json: bool,
) -> None:
    """One model is in memory at a time, and its problem does not stop the others."""
    from dccbench.analysis.score import Scorer

    scorer_for = cache(lambda trained_on: Scorer(request, [trained_on] if trained_on else []))
    scored, problems = [], []
    for name, load in loaders:
        try:
            trained = load()
            scorer = scorer_for(trained.data)
            found = scorer.score(trained)
        except InputError as error:
            if len(loaders) == 1:
                raise
            problems.append((name, str(error)))
            continue
        if out and found.scores.weights:
            found.scores.write(found.scores.weights.folder(out, found.scores.weights_sha256))
        scored.append((name, _describe(trained, found), found.scores))
    if len(loaders) == 1:
        _print_one(*scored[0][1:], as_json)
    elif as_json:
        print_json([{"model": name} | facts for name, facts, _ in scored])
    elif scored:
        cells = [[name, facts["weights"], *_cells(scores)] for name, facts, scores in scored]
        print_grid(["Model", "Weights", *_NUMERIC, "Class order"], cells, _NUMERIC)
    if out and scored:
        _say_where_they_go(out, scorer.unlike_imagenet)
    _raise_problems(problems, f"{len(loaders)} models")


def _say_where_they_go(out: Path, unlike_imagenet: Sequence[str]) -> None:
    if unlike_imagenet:
        why = "; ".join(unlike_imagenet)
        place = f"lists them in test_sets, since this is not ImageNet's standard validation set ({why})"
    else:
        place = "adds those of the paper's models to Table 1, and lists any others in test_sets"
    log.info("The scores are kept. `dccbench tables %s` %s.", out, place)


def _describe(trained: "TrainedModel", found: "ScoredModel") -> dict[str, Any]:
    """Log how a model was scored, and return that for --json."""
    others = f" (for {' or '.join(trained.other_weights)}, use --weights)" if trained.other_weights else ""
    log.info("Weights: %s%s", trained.weights, others)
    log.info("Class order: %s", found.order)
    if found.scores.masked:
        log.info(
            "Only the data's %d classes compete. Among all %d outputs, top-1 is %.2f.",
            found.classes,
            trained.head.outputs,
            found.unmasked_top1,
        )
    framing = trained.preprocessing.framing
    return _score_facts(found.scores) | {
        "unmasked_top1": found.unmasked_top1,
        "weights": trained.weights,
        "other_weights": trained.other_weights,
        "preprocessing": {
            "input_size": framing.shape,
            "crop_share": framing.centre_share,
            "crop_mode": framing.mode,
            "interpolation": framing.interpolation,
            "mean": trained.preprocessing.mean,
            "std": trained.preprocessing.std,
        },
    }


def _score_facts(scores: "Scores") -> dict[str, Any]:
    keys = {"data", "fingerprint", "top1", "top5", "evaluated", "parts", "class_order", "masked", "precision"}
    return scores.model_dump(include={*keys, "is_imagenet_validation"})


def _numbers(scores: "Scores | PartScore") -> list[str]:
    return [f"{scores.top1:.2f}", f"{scores.top5:.2f}", f"{scores.evaluated:,}"]


def _cells(scores: "Scores") -> list[str]:
    return [*_numbers(scores), scores.class_order + ", masked" * scores.masked]


def _print_one(facts: dict[str, Any], scores: "Scores", as_json: bool) -> None:
    if as_json:
        print_json(facts)
        return
    if scores.parts:
        print_grid(["Set", *_NUMERIC], [[part.name, *_numbers(part)] for part in scores.parts], _NUMERIC)
    mean = f", as a mean over {len(scores.parts)} sets" * bool(scores.parts)
    print(f"top-1 {scores.top1:.2f}, top-5 {scores.top5:.2f} on {scores.evaluated:,} images{mean}")


def _print_runs(scored: list["ScoredRun"], problems: list[tuple[str, str]], as_json: bool) -> None:
    facts, cells = [], []
    for run, scores, skipped in scored:
        name, spec = run.folder.name, run.spec
        facts.append({"run": name, "model": spec.model.name, "seed": spec.seed, "skipped": skipped})
        facts[-1] |= _score_facts(scores)
        cells.append([name, *_cells(scores), "earlier" if skipped else "now"])
    if as_json:
        print_json(facts)
    elif scored:
        print_grid(["Run", *_NUMERIC, "Class order", "Scored"], cells, _NUMERIC)
        if parts := scored[0].scores.parts:
            log.info("Each score is a mean over %d sets, which --json lists.", len(parts))
        log.info("The scores are kept with the runs. `dccbench tables` adds them to the tables.")
    _raise_problems(problems, f"{len(scored) + len(problems)} runs")


def _raise_problems(problems: list[tuple[str, str]], among: str) -> None:
    """Several subjects often share a problem, which is then told once."""
    for problem, name in {problem: name for name, problem in problems}.items():
        log.warning("%s: %s", name, problem)
    if problems:
        raise InputError(f"{len(problems)} of {among} could not be scored.")
