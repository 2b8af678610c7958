"""Each contrast of a study, paired by seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dccbench.errors import InputError
from dccbench.records.correct import Correct
from dccbench.records.folder import StoredRun
from dccbench.report.stats.contrasts import Contrast, contrasts_in
from dccbench.report.stats.further import FurtherSet
from dccbench.report.stats.groups import Group
from dccbench.report.stats.intervals import Difference, paired_difference, sampling_margin
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import differences, training_conditions


@dataclass(frozen=True)
class Comparison:
    contrast: Contrast
    difference: Difference
    test_set_margin: float | None
    # Each run that would have made one more pair, and why it does not.
    absent: tuple[str, ...]
    unlike: str

    @property
    def verdict(self) -> str:
        seeds, verdict = len(self.difference.by_seed), self.difference.verdict
        return f"{verdict} at {seeds} seed{'s' * (seeds > 1)}" if verdict == "not separable" else verdict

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
    return [_compare(study, contrast, further) for contrast in contrasts_in(study)]


def _compare(study: Study, contrast: Contrast, further: FurtherSet | None) -> Comparison:
    weights = contrast.weights
    groups = {name: study.groups[name] for name in weights}
    runs = {
        name: {run.spec.seed: run for run in (further.scored(group.finished) if further else group.finished)}
        for name, group in groups.items()
    }
    seeds = sorted(set.intersection(*map(set, runs.values())))
    paired = {name: [own[seed] for seed in seeds] for name, own in runs.items()}
    by_seed = [sum(weights[name] * _top1(own[seed], further) for name, own in runs.items()) for seed in seeds]
    by_image = _by_image(
        [(weights[name] / len(seeds), _correct(run, further)) for name, own in paired.items() for run in own]
    )
    wanted = {seed for group in groups.values() for seed in _seeds(group)}
    conditions = further.conditions if further else training_conditions
    return Comparison(
        contrast,
        paired_difference(by_seed, 100 / (further.images if further else study.spec.data.held_out_images)),
        None if by_image is None else sampling_margin(by_image),
        tuple(line for name in groups for line in _absent(name, groups[name], wanted - runs[name].keys())),
        differences(each for own in paired.values() for each in conditions(own)),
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


def _absent(name: str, group: Group, lacking: set[int]) -> Iterator[str]:
    for why, known in (
        ("not scored", {run.spec.seed for run in group.finished}),
        ("failed", group.failed_seeds),
        ("unfinished", group.unfinished_seeds),
        ("missing", lacking),
    ):
        if seeds := lacking & known:
            yield f"{name} seed{'s' * (len(seeds) > 1)} {', '.join(map(str, sorted(seeds)))} {why}"
        lacking = lacking - known
