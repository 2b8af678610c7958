"""Further test sets: what `eval` has scored a study's runs on, besides their own held-out split."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dccbench.records.folder import StoredRun
from dccbench.records.scores import Scores
from dccbench.report.stats.sources import Sources
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import Conditions, software, training_conditions


@dataclass(frozen=True)
class FurtherSet:
    """One study's scores on one test set."""

    study: Study
    # A name that two test sets share carries a hash or a number.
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


def find_further_sets(sources: Sources, studies: Sequence[Study]) -> list[FurtherSet]:
    found: dict[tuple[str, int], dict[str, Scores]] = defaultdict(dict)
    first: dict[str, Scores] = {}
    for index, study in enumerate(studies):
        for run in (run for group in study.groups if not group.is_published for run in group.finished):
            for scores in sources.scores[run.spec.name]:
                found[scores.fingerprint, index][run.spec.name] = scores
                first.setdefault(scores.fingerprint, scores)

    def name(key: str) -> str:
        namesakes = sorted(other for other in first if first[other].data == first[key].data)
        suffix = f"version {namesakes.index(key) + 1}" if studies[0].by_label else key[:6]
        return first[key].data + f" ({suffix})" * (len(namesakes) > 1)

    names = {key: name(key) for key in first}
    return [
        FurtherSet(studies[index], names[key], key, first[key].evaluated, found[key, index])
        for key, index in sorted(found, key=lambda pair: (names[pair[0]], pair[1]))
    ]
