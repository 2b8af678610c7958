"""The records as tidy frames."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from dccbench.errors import InputError
from dccbench.records.behaviour import Behaviour
from dccbench.records.correct import Correct
from dccbench.records.folder import StoredRun
from dccbench.records.scores import Scores, read_scores
from dccbench.report.arms import arm_rows, name_arms
from dccbench.report.reading import ListedArm
from dccbench.report.rows import Row, frame_of, grouped
from dccbench.report.studies import Study, in_order
from dccbench.spec.paper import Paper

# Each is a field of `Result` and of `Scores`, with its heading. The first is the one that is compared.
METRICS = {"top1": "Top-1", "top5": "Top-5"}
# The value of `scored_on` for a run's own held-out split.
HELD_OUT = ""
OUTCOMES = ("finished", "failed", "unfinished")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frames:
    """A run goes by its folder, an arm by its number, and a study by its `key`."""

    studies: list[Study]
    # A row for each model at each point of each study. arms.py has the columns.
    arms: pd.DataFrame
    # arm, suite, run, seed, and whether it is finished, failed or unfinished. Trials are not among them.
    members: pd.DataFrame
    # run, scored_on, the metrics, held_out_top1, correct (by image), and the records behind them
    scores: pd.DataFrame
    # key, scored_on, test_set (its name), fingerprint, eval_size, evaluated (its images)
    test_sets: pd.DataFrame


def make_frames(listed: Sequence[ListedArm], paper: Paper) -> Frames:
    by_study: dict[str, dict[object, list[ListedArm]]] = defaultdict(lambda: defaultdict(list))
    for each in listed:
        by_study[each.study][each.place].append(each)
    found = [pair for own in by_study.values() for pair in _studies(list(own.values()), paper)]
    arms_of = {study.key: arms for study, arms in found}
    studies = in_order([study for study, _ in found])
    arms: list[Row] = [
        arm | {"key": study.key, "study": study.name, "tag": study.tag, "suite": study.suites}
        for study in studies
        for arm in arms_of[study.key]
    ]
    arms = [arm | {"arm": number} for number, arm in enumerate(arms)]
    finished = {run.folder: run for arm in arms for run in arm["finished_runs"]}
    scores = [row for run in finished.values() for row in _scores(run)]
    return Frames(
        studies,
        frame_of(arms, "arm", "key", "suite", "suites"),
        frame_of([row for arm in arms for row in _members(arm)], "arm", "suite", "run", "seed", *OUTCOMES),
        frame_of(scores, "run", "scored_on", *METRICS, "held_out_top1").astype(
            dict.fromkeys((*METRICS, "held_out_top1"), float)
        ),
        frame_of(list(_test_sets(studies, arms, scores)), "key", "scored_on", "evaluated"),
    )


def name_test_sets(evaluations: Sequence[Scores]) -> dict[str, str]:
    """Return a name for each fingerprint. Two test sets that share a name are numbered."""
    first = {scores.fingerprint: scores.data for scores in reversed(evaluations)}
    namesakes = {name: sorted(key for key in first if first[key] == name) for name in first.values()}
    return {
        key: name + f" (version {namesakes[name].index(key) + 1})" * (len(namesakes[name]) > 1)
        for key, name in first.items()
    }


def _studies(listings: list[list[ListedArm]], paper: Paper) -> Iterator[tuple[Study, list[Row]]]:
    """Return a study and its arms for each precision, unless that is what the grid varies."""
    every = [each for own in listings for each in own]
    rule, is_joined = every[0].record.rule, every[0].is_joined
    if is_joined:
        listings.sort(key=lambda own: (own[0].arm.model.name, own[0].place))
        seeds = {run.spec.seed for each in every for run in each.runs}
    else:
        seeds = {seed for each in every for seed in each.arm.settings[0].runs}
    listings.sort(key=lambda own: not own[0].arm.is_custom)
    rows: list[Row] = [
        row | {"place": place, "suites": sorted({each.record.suite for each in own})}
        for place, own in enumerate(listings)
        for row in arm_rows(own, seeds)
    ]
    standard = (protocol.data for protocol in paper.protocols.values())
    data_title = next((data.name for data in standard if data.matches(rule.data)), rule.data.name)
    precisions = set() if "precision" in rule.grid else {row["precision"] for row in rows} - {None}
    for precision in sorted(precisions) or [None]:
        # A model with no finished run has no precision yet, and shows as absent in each study.
        arms = [dict(row) for row in rows if not precision or row["precision"] in (precision, None)]
        name_arms(arms)
        study = Study(
            name=every[0].study[:6] if is_joined else every[0].study,
            precision=precision,
            rule=rule,
            records=tuple({id(each.record): each.record for each in every}.values()),
            is_joined=is_joined,
            specs=tuple(arm["spec"] for arm in arms),
            data_title=data_title,
            has_scores=any(arm["finished_runs"] for arm in arms),
            has_custom_model=arms[0]["is_custom"],
            is_incomplete=not all(each.has_ended for each in every),
        )
        yield study, arms


def _members(arm: Row) -> Iterator[Row]:
    counted = {run.folder for run in (*arm["finished_runs"], *arm["unfinished_runs"])}
    for listing in arm["listings"]:
        for run in (run for run in listing.runs if run.folder in counted):
            outcome = "finished" if run.result else "failed" if run.failure else "unfinished"
            yield {
                "arm": arm["arm"],
                "suite": listing.record.suite,
                "run": run.folder,
                "seed": run.spec.seed,
                **{each: int(each == outcome) for each in OUTCOMES},
            }


def _scores(run: StoredRun) -> Iterator[Row]:
    assert run.result, "only a finished run has scores"
    shared = {"run": run.folder, "stored": run, "held_out_top1": run.result.top1}
    shared |= {"budget_id": run.spec.budget_id, "behaviour": Behaviour.read(run.folder)}
    if (correct := Correct.read(run.folder)) and correct.images != run.spec.data.held_out_images:
        raise InputError(f"{run.folder / Correct.FILE_NAME}: belongs to another run. Restore or delete it.")
    metrics = {metric: getattr(run.result, metric) for metric in METRICS}
    yield shared | metrics | {"scored_on": HELD_OUT, "correct": correct, "evaluation": None}
    for scores in read_scores(run.folder):
        if run.result.weights_sha256 not in (None, scores.weights_sha256):
            log.warning("%s: its score on %s is of other weights, and is left out.", run.folder, scores.data)
            continue
        metrics = {metric: getattr(scores, metric) for metric in METRICS}
        scored_on = f"{scores.fingerprint} {scores.image_size or 0}"
        yield shared | metrics | {"scored_on": scored_on, "correct": scores.correct, "evaluation": scores}


def _test_sets(studies: Sequence[Study], arms: Sequence[Row], scores: Sequence[Row]) -> Iterator[Row]:
    """Return each study's held-out split, and then each further set on which one of its runs was scored."""
    further = [row for row in scores if row["evaluation"]]
    names, of_run = name_test_sets([row["evaluation"] for row in further]), grouped(further, "run")
    for study in studies:
        held_out = {"key": study.key, "scored_on": HELD_OUT, "evaluated": study.specs[0].data.held_out_images}
        yield held_out | dict.fromkeys(("test_set", "fingerprint", "eval_size"))
    found = {
        (arm["key"], row["scored_on"]): row["evaluation"]
        for arm in arms
        if not arm["is_borrowed"]
        for run in arm["finished_runs"]
        for row in of_run[run.folder]
    }
    rows = (
        {
            "key": key,
            "scored_on": scored_on,
            "test_set": names[evaluation.fingerprint],
            "evaluated": evaluation.evaluated,
            "fingerprint": evaluation.fingerprint,
            "eval_size": evaluation.image_size,
        }
        for (key, scored_on), evaluation in found.items()
    )
    yield from sorted(rows, key=lambda row: (row["test_set"], row["eval_size"] or 0))
