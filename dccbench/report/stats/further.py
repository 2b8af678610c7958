"""Further test sets: what `eval` has scored a study's runs on, besides their own held-out split."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dccbench.records.folder import StoredRun
from dccbench.records.scores import Scores, read_scores
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import Conditions, software, training_conditions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FurtherSet:
    """One study's scores on one test set."""

    study: Study
    # A name that two test sets share carries a hash.
    name: str
    fingerprint: str
    images: int
    by_run: dict[str, Scores]

    def scored(self, runs: Sequence[StoredRun]) -> list[StoredRun]:
        return [run for run in runs if run.spec.name in self.by_run]

    def of(self, run: StoredRun) -> Scores:
        return self.by_run[run.spec.name]

    def conditions(self, runs: Sequence[StoredRun]) -> Iterator[Conditions]:
        yield from training_conditions(runs)
        for scores in map(self.of, runs):
            used = {"class order": scores.class_order, "precision": scores.precision}
            used_with = {**used, **software(scores.code, scores.libraries)}
            yield {f"eval's {name}": value for name, value in used_with.items()}


def find_further_sets(studies: Sequence[Study]) -> list[FurtherSet]:
    found: dict[tuple[str, int], dict[str, Scores]] = defaultdict(dict)
    first: dict[str, Scores] = {}
    for index, study in enumerate(studies):
        for run in (run for group in study.groups if not group.is_published for run in group.finished):
            for scores in _current_scores(run):
                found[scores.fingerprint, index][run.spec.name] = scores
                first.setdefault(scores.fingerprint, scores)
    uses = Counter(scores.data for scores in first.values())
    names = {key: s.data + (f" ({key[:6]})" if uses[s.data] > 1 else "") for key, s in first.items()}
    return [
        FurtherSet(studies[index], names[key], key, first[key].evaluated, found[key, index])
        for key, index in sorted(found, key=lambda pair: (names[pair[0]], pair[1]))
    ]


def _current_scores(run: StoredRun) -> Iterator[Scores]:
    for scores in read_scores(run.folder):
        if run.result and run.result.weights_sha256 in (None, scores.weights_sha256):
            yield scores
        else:
            log.warning("%s: its score on %s is of other weights, and is left out.", run.folder, scores.data)
