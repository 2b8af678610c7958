"""Score runs on a test set or at another size, and keep each score in its run's folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dccbench.analysis.class_order import Head, OtherClassesError
from dccbench.analysis.load import TrainedModel, from_run, model_of
from dccbench.analysis.score import ScoredModel, Scorer, ScoringRequest
from dccbench.data.classes import numbered
from dccbench.data.content_order import decoding_marks
from dccbench.errors import InputError
from dccbench.models.registry import resolve_model
from dccbench.records.folder import WEIGHTS, StoredRun, file_sha256, read_run, read_runs
from dccbench.records.scores import Scores, read_scores

log = logging.getLogger(__name__)


class ScoredRun(NamedTuple):
    run: StoredRun
    scores: Scores
    skipped: bool = False


def score_run(
    folder: Path, request: ScoringRequest, model_file: str | None, image_size: int | None
) -> tuple[TrainedModel, ScoredModel]:
    """The score is kept if a size is given."""
    trained, run = from_run(folder, model_file, image_size), read_run(folder)
    assert run
    if isinstance(run.spec.data.validation, float):
        log.warning(
            "This run is a search's trial: its recorded score is on a slice of the training split. "
            "Choosing among trials by this one would bias the result."
        )
    found = Scorer(request, [run.spec.data]).score(trained)
    if image_size and not run.spec.is_trial:
        _keep(found.scores, run)
        log.info("The score is kept with the run. `dccbench tables` adds it to the tables.")
    return trained, found


def _keep(scores: Scores, run: StoredRun) -> Scores:
    own_size = scores.image_size == run.spec.budget.image_size
    kept = scores.model_copy(update={"image_size": None}) if own_size else scores
    kept.write(run.folder)
    return kept


def score_runs(
    folders: Sequence[Path], request: ScoringRequest, model_files: Sequence[str], image_size: int | None
) -> tuple[list[ScoredRun], list[tuple[str, str]]]:
    """Return the scores, each kept as soon as it was known, and the name and problem of each other run.

    Trials are passed over, since scoring them would invite a choice by test scores. So are runs with other
    classes than the test set's, unless there are no others.
    """
    runs: list[StoredRun] = []
    for folder in folders:
        found = [run] if (run := read_run(folder)) else read_runs(folder)
        runs += [run for run in found if run.result and not run.spec.is_trial]
    if not runs:
        raise InputError(
            f"{folders[0]}: has no finished run, trials aside. See `dccbench status`, or give another folder."
        )
    scorer = Scorer(request, [run.spec.data for run in runs])
    orders, classes = [_order_name(scorer, run) for run in runs], scorer.source.classes
    # Beside runs that know the classes by name, one that merely has as many is of another task.
    needs_names = "names" in orders and classes != numbered(len(classes))
    fitting = [
        run for run, order in zip(runs, orders, strict=True) if (order == "names" if needs_names else order)
    ]
    if fitting and len(fitting) < len(runs):
        log.info("Passing over %d of %d runs, which have other classes.", len(runs) - len(fitting), len(runs))
    scored, problems = [], []
    for run in fitting or runs:
        try:
            scored.append(_score(run, scorer, model_files, image_size))
        except InputError as error:
            problems.append((run.folder.name, str(error)))
    return scored, problems


def _head(run: StoredRun) -> Head:
    return Head(len(run.spec.data.classes), run.spec.data.classes)


def _order_name(scorer: Scorer, run: StoredRun) -> str | None:
    try:
        return scorer.order(_head(run)).name
    except OtherClassesError:
        return None


def _score(run: StoredRun, scorer: Scorer, model_files: Sequence[str], image_size: int | None) -> ScoredRun:
    weights, wanted_order = run.folder / WEIGHTS, scorer.request.class_order
    sha256 = file_sha256(weights) if weights.exists() else None
    other_size = None if image_size == run.spec.budget.image_size else image_size
    for kept in read_scores(run.folder):
        same_images = (kept.fingerprint, kept.image_size) == (scorer.fingerprint, other_size)
        same_weights = sha256 in (None, kept.weights_sha256) and wanted_order in (None, kept.class_order)
        if same_images and same_weights and not _is_outdated(kept, run, scorer):
            if not wanted_order and kept.class_order != "names":
                log.warning(
                    "%s keeps its score in the class order %r. --class-order scores it again.",
                    run.folder.name,
                    kept.class_order,
                )
            return ScoredRun(run, kept, skipped=True)
    if sha256 is None:
        raise InputError(f"{weights} does not exist. Restore it to score this run.")
    scorer.order(_head(run))  # so that a run of another task is not asked for its code
    trained = from_run(run.folder, _model_file(run, model_files), image_size)
    return ScoredRun(run, _keep(scorer.score(trained).scores, run))


def _is_outdated(kept: Scores, run: StoredRun, scorer: Scorer) -> bool:
    """Version 1 masked no outputs, kept scores in a wrong class order, and took pixels as stored."""
    return kept.format_version == 1 and (
        kept.class_order != "names"
        or len(scorer.competing(_head(run), run.spec.data)) < _head(run).outputs
        or bool(decoding_marks(scorer.source.held_out))
    )


def _model_file(run: StoredRun, model_files: Sequence[str]) -> str | None:
    """Return the file with the run's model or else its namesake, which `from_run` will say is not it."""
    size, name = run.spec.budget.image_size, run.spec.model.name
    namesake = next((file for file in model_files if resolve_model(file, size).name == name), None)
    return next((file for file in model_files if model_of(run, file)), namesake)
