"""Each contrast of a study, paired by seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dccbench.errors import InputError
from dccbench.records.correct import Correct
from dccbench.records.folder import StoredRun
from dccbench.report.stats.contrasts import Contrast, contrasts_in
from dccbench.report.stats.groups import Group
from dccbench.report.stats.intervals import Difference, paired_difference, sampling_margin
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import differences, marked, training_conditions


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
        return "" if self.difference.mean is None else marked(signed(self.difference.mean), self.unlike)

    @property
    def interval_text(self) -> str:
        return " to ".join(map(signed, self.difference.interval or ()))


def signed(points: float) -> str:
    return f"{points:+z.2f}".replace("-", "−")


def compare(study: Study) -> list[Comparison]:
    return [_compare(study, contrast) for contrast in contrasts_in(study)]


def _compare(study: Study, contrast: Contrast) -> Comparison:
    weights = contrast.weights
    groups = {name: study.groups[name] for name in weights}
    runs = {name: {run.spec.seed: run for run in group.finished} for name, group in groups.items()}
    scores = {name: {result.seed: result.top1 for result in group.results} for name, group in groups.items()}
    paired = sorted(set.intersection(*map(set, runs.values())))
    by_seed = [sum(weight * scores[name][seed] for name, weight in weights.items()) for seed in paired]
    by_image = _by_image(
        [(weights[name] / len(paired), runs[name][seed]) for name in runs for seed in paired]
    )
    wanted = {seed for group in groups.values() for seed in _seeds(group)}
    return Comparison(
        contrast,
        paired_difference(by_seed, 100 / study.spec.data.held_out_images),
        None if by_image is None else sampling_margin(by_image),
        tuple(line for name, group in groups.items() for line in _absent(name, group, wanted)),
        differences(each for own in runs.values() for each in training_conditions([own[s] for s in paired])),
    )


def _seeds(group: Group) -> set[int]:
    finished = (run.spec.seed for run in group.finished)
    return {*finished, *group.failed_seeds, *group.unfinished_seeds, *group.missing_seeds}


def _absent(name: str, group: Group, wanted: set[int]) -> Iterator[str]:
    lacking = wanted - {run.spec.seed for run in group.finished}
    failed, unfinished = lacking & group.failed_seeds, lacking & group.unfinished_seeds
    for why, seeds in (
        ("failed", failed),
        ("unfinished", unfinished),
        ("missing", lacking - failed - unfinished),
    ):
        if seeds:
            yield f"{name} seed{'s' * (len(seeds) > 1)} {', '.join(map(str, sorted(seeds)))} {why}"


def _by_image(weighted: Sequence[tuple[float, StoredRun]]) -> NDArray[np.float64] | None:
    """Return the contrast for each held-out image, if every run kept which ones it got right."""
    terms = []
    for weight, run in weighted:
        if (correct := Correct.read(run.folder)) is None:
            return None
        if correct.images != run.spec.data.held_out_images:
            raise InputError(
                f"{run.folder / Correct.FILE_NAME}: belongs to another run. Restore or delete it."
            )
        terms.append(100.0 * weight * correct.flags())
    return np.sum(terms, axis=0) if terms else None
