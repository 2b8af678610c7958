"""Each contrast of a study, paired by seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dccbench.errors import InputError
from dccbench.records.correct import Correct
from dccbench.records.folder import StoredRun
from dccbench.report.stats.contrasts import Question
from dccbench.report.stats.further import FurtherSet
from dccbench.report.stats.groups import Group
from dccbench.report.stats.intervals import Difference, paired_difference, sampling_margin
from dccbench.report.stats.marks import Mark, Symbol, marks_on
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import differences, training_conditions
from dccbench.report.stats.verdicts import Judgement, judge

_UNJUDGED = Judgement("not measured")


@dataclass(frozen=True)
class Comparison:
    question: Question
    difference: Difference
    test_set_margin: float | None
    # Each run that would have made one more pair, and why it does not.
    absent: tuple[str, ...]
    unlike: str
    judgement: Judgement = _UNJUDGED

    @property
    def verdict_text(self) -> str:
        verdict = self.judgement.verdict
        return f"equal within ± {self.question.margin:g}" if verdict == "equal" else verdict

    @property
    def marks(self) -> tuple[Mark, ...]:
        sides = (m for group, _ in self.question.terms for m in group.marks if m.symbol != Symbol.UNLIKE)
        own = marks_on(self.question.name, {Symbol.UNLIKE: self.unlike})
        return (*own, *sides) if self.difference.by_seed else ()

    @property
    def mean_text(self) -> str:
        return "" if self.difference.mean is None else signed(self.difference.mean)

    @property
    def interval_text(self) -> str:
        return " to ".join(map(signed, self.difference.interval or ()))


def signed(points: float) -> str:
    return f"{points:+z.2f}".replace("-", "−")


def compare(study: Study, further: FurtherSet | None = None) -> list[Comparison]:
    """On the runs' own held-out split, or on a further test set."""
    every = [_compare(study, question, further) for question in study.questions]
    judgements = judge([each.difference for each in every], [each.question.margin for each in every])
    return [
        replace(each, judgement=judgement)
        for each, judgement in zip(every, judgements, strict=True)
        if each.question not in study.shown_elsewhere
    ]


def difference_of(study: Study, question: Question, further: FurtherSet | None) -> Difference:
    runs, seeds = _paired(question, further)
    sides = [(weight, own) for (_, weight), own in zip(question.terms, runs, strict=True)]
    by_seed = [sum(weight * _top1(own[seed], further) for weight, own in sides) for seed in seeds]
    return paired_difference(by_seed, 100 / (further.images if further else study.spec.data.held_out_images))


def _paired(question: Question, further: FurtherSet | None) -> tuple[list[dict[int, StoredRun]], list[int]]:
    """Return each side's runs by seed, and the seeds that every side has."""
    runs = [
        {run.spec.seed: run for run in (further.scored(group.finished) if further else group.finished)}
        for group, _ in question.terms
    ]
    return runs, sorted(set.intersection(*map(set, runs)))


def _compare(study: Study, question: Question, further: FurtherSet | None) -> Comparison:
    groups, weights = zip(*question.terms, strict=True)
    runs, seeds = _paired(question, further)
    sides = list(zip(weights, runs, strict=True))
    by_image = _by_image(
        [(weight / len(seeds), _correct(own[seed], further)) for weight, own in sides for seed in seeds]
    )
    wanted = {seed for group in groups for seed in _seeds(group)}
    conditions = further.conditions if further else training_conditions
    return Comparison(
        question,
        difference_of(study, question, further),
        None if by_image is None else sampling_margin(by_image),
        tuple(
            line
            for group, own in zip(groups, runs, strict=True)
            for line in _absent(group, wanted - own.keys())
        ),
        differences(
            (each for own in runs for each in conditions([own[seed] for seed in seeds])),
            hashes=not study.by_label,
        ),
    )


def _top1(run: StoredRun, further: FurtherSet | None) -> float:
    assert run.result, "only finished runs are paired"
    return further.of(run).top1 if further else run.result.top1


def _correct(run: StoredRun, further: FurtherSet | None) -> Correct | None:
    if further:
        return further.of(run).correct
    if (correct := Correct.read(run.folder)) and correct.images != run.spec.data.held_out_images:
        raise InputError(f"{run.folder / Correct.FILE_NAME}: belongs to another run. Restore or delete it.")
    return correct


def _by_image(weighted: Sequence[tuple[float, Correct | None]]) -> NDArray[np.float64] | None:
    """Return the contrast for each image, if every run kept which ones it got right."""
    terms = [100.0 * weight * correct.flags() for weight, correct in weighted if correct]
    return np.sum(terms, axis=0) if terms and len(terms) == len(weighted) else None


def _seeds(group: Group) -> set[int]:
    return {*(run.spec.seed for run in (*group.finished, *group.unfinished)), *group.missing_seeds}


def _absent(group: Group, lacking: set[int]) -> Iterator[str]:
    for why, known in (
        ("not scored", {run.spec.seed for run in group.finished}),
        ("failed", group.failed_seeds),
        ("unfinished", group.unfinished_seeds),
        ("missing", lacking),
    ):
        if seeds := lacking & known:
            yield f"{group.title} seed{'s' * (len(seeds) > 1)} {', '.join(map(str, sorted(seeds)))} {why}"
        lacking = lacking - known
