"""Score every finished run of an output folder on a further test set, and keep the scores."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dccbench.analysis.load import from_run, model_of
from dccbench.analysis.score import Scorer
from dccbench.data.splits import DecodedSplit, EncodedSplit, Source
from dccbench.errors import InputError
from dccbench.models.registry import resolve_model
from dccbench.records.correct import Correct
from dccbench.records.folder import WEIGHTS, StoredRun, file_sha256, read_runs
from dccbench.records.formats import storable
from dccbench.records.provenance import current_code, library_versions
from dccbench.records.scores import Scores, read_scores
from dccbench.spec.files import digest

# This decides a test set's fingerprint, so changing it would have every run scored again.
HASHED_FILES = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredRun:
    """`scores` is None where the run could not be scored, and `problem` then says why."""

    run: StoredRun
    scores: Scores | None
    skipped: bool = False
    problem: str = ""


def finished_runs(out: Path) -> list[StoredRun]:
    """A search's trials are left out: scoring them would invite a choice by test scores."""
    if not (runs := [run for run in read_runs(out) if run.result and not run.spec.is_trial]):
        raise InputError(
            f"{out}: has no finished run, trials aside. See `dccbench status`, or give another folder."
        )
    return runs


def score_runs(
    runs: Sequence[StoredRun],
    scorer: Scorer,
    model_files: Sequence[str],
    command: Sequence[str],
    on_progress: Callable[[int, int], None],
) -> list[ScoredRun]:
    """Each score is kept as soon as it is known, and one run's problem does not stop the others."""
    fingerprint, images = _fingerprint(scorer.source), len(scorer.source.held_out)
    per_class = np.unique(scorer.source.held_out.labels, return_counts=True)[1]
    code, libraries = current_code(), library_versions()

    def score(run: StoredRun, done: int) -> ScoredRun:
        weights = run.folder / WEIGHTS
        sha256 = file_sha256(weights) if weights.exists() else None
        for kept in read_scores(run.folder):
            same_weights, same_order = (
                sha256 in (None, kept.weights_sha256),
                scorer.class_order in (None, kept.class_order),
            )
            if kept.fingerprint == fingerprint and same_weights and same_order:
                if not scorer.class_order and kept.class_order != "names":
                    log.warning(
                        "%s keeps its score in the class order %r. --class-order scores it again.",
                        run.folder.name,
                        kept.class_order,
                    )
                return ScoredRun(run, kept, skipped=True)
        if sha256 is None:
            raise InputError(f"{weights} does not exist. Restore it to score this run.")
        trained = from_run(run.folder, _model_file(run, model_files))
        result, order = scorer.score(trained, lambda own, _: on_progress(done + own, len(runs) * images))
        scores = Scores(
            data=storable(Path(scorer.data).expanduser().resolve().name),
            fingerprint=fingerprint,
            evaluated=result.evaluated,
            balanced=bool(per_class.min() == per_class.max()),
            top1=result.top1,
            top5=result.top5,
            correct=Correct.of(result.correct),
            class_order=order.name,
            precision=trained.precision,
            weights_sha256=sha256,
            device=scorer.device.type,
            command=tuple(command),
            code=code,
            libraries=libraries,
        )
        scores.write(run.folder)
        return ScoredRun(run, scores)

    scored = []
    for number, run in enumerate(runs):
        try:
            scored.append(score(run, number * images))
        except InputError as error:
            scored.append(ScoredRun(run, None, problem=str(error)))
    return scored


def _model_file(run: StoredRun, model_files: Sequence[str]) -> str | None:
    size, name = run.spec.budget.image_size, run.spec.model.name
    namesake = next((file for file in model_files if resolve_model(file, size).name == name), None)
    return next((file for file in model_files if model_of(run, file)), namesake)


def _fingerprint(source: Source) -> str:
    """Hash the classes, the labels and the pixels; or, of files, every size and some of their bytes."""
    split = source.held_out
    content = hashlib.sha256(split.labels.astype("<i8").tobytes())
    if isinstance(split, DecodedSplit):
        content.update(split.pixels.tobytes())
    elif isinstance(split, EncodedSplit):
        content.update(split.encoded_sizes().astype("<i8").tobytes())
        for index in range(0, len(split), -(-len(split) // HASHED_FILES)):
            content.update(split.encoded(index))
    return digest([source.classes, content.hexdigest()])
