"""A study: the models that share a budget, a data set and a precision, and so can be compared."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dccbench.records.folder import StoredRun
from dccbench.report.stats.groups import Group, group_runs
from dccbench.report.stats.protocols import is_bundled
from dccbench.report.stats.unlike import unlike_notes
from dccbench.spec.files import digest
from dccbench.spec.run import RunSpec


@dataclass(frozen=True)
class Study:
    # By model name. A name that two networks share carries a hash, as in the summary.
    groups: dict[str, Group]
    # Those that are a bundled model, unchanged.
    bundled: frozenset[str]
    precision: str | None

    @property
    def spec(self) -> RunSpec:
        """Any one run's, for its budget and data."""
        return next(iter(self.groups.values())).spec

    @property
    def key(self) -> str:
        return "-".join(filter(None, [self.spec.budget_id[:6], self.precision]))

    @property
    def ranked(self) -> list[tuple[str, Group]]:
        return sorted(self.groups.items(), key=lambda item: -(item[1].top1 or 0))

    @property
    def unlike_notes(self) -> list[str]:
        return unlike_notes((name, group.unlike) for name, group in self.groups.items())

    @property
    def suites(self) -> str:
        return ", ".join(sorted({group.spec.suite for group in self.groups.values()}))

    @property
    def scale(self) -> str:
        spec = self.spec
        epochs = round(spec.steps / spec.steps_per_epoch, 1)
        parts = [spec.data.name, f"{spec.budget.image_size} px", f"{epochs:g} epoch{'s' * (epochs != 1)}"]
        return ", ".join(filter(None, [*parts, "fine-tuned" if spec.init else None, self.precision]))


def find_studies(runs: Sequence[StoredRun]) -> list[Study]:
    """Those that trained on most images come first."""
    groups = group_runs(runs, by_suite=False)
    studies = []
    for budget_id in sorted({group.spec.budget_id for group in groups}):
        alike = [group for group in groups if group.spec.budget_id == budget_id]
        precisions: list[str | None] = [*sorted({group.precision for group in alike if group.precision})]
        # A model with no finished run has no precision yet, and shows as absent in each study.
        studies += [
            _study([group for group in alike if group.precision in (precision, None)], precision)
            for precision in precisions or [None]
        ]
    return sorted(studies, key=lambda study: -study.spec.steps * study.spec.budget.batch_size)


def _study(groups: list[Group], precision: str | None) -> Study:
    uses = Counter(group.spec.model.name for group in groups)
    named, bundled = {}, set()
    for group in groups:
        name = group.spec.model.name
        if is_bundled(group.spec):
            bundled.add(name)
        elif uses[name] > 1:
            name = f"{name} ({digest(group.spec.model.identity())[:6]})"
        named[name] = group
    return Study(named, frozenset(bundled), precision)
