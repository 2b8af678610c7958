"""A study: the models that may be compared. Its record says which, or else they share a budget."""

import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, product
from pathlib import Path

from dccbench.errors import InputError, suggest
from dccbench.records.study import Rule, StudyRecord
from dccbench.report.stats.arms import FoundStudy
from dccbench.report.stats.contrasts import Question, questions_about
from dccbench.report.stats.groups import Group, group_arms, group_runs, named
from dccbench.report.stats.marks import mark_notes
from dccbench.report.stats.sources import Sources, distinct
from dccbench.report.stats.values import differing, key_text, value_text, values_text
from dccbench.spec.model import load_model
from dccbench.spec.paper import load_paper
from dccbench.spec.presets import bundled, is_path
from dccbench.spec.run import RunSpec
from dccbench.spec.study import Point

_QUANTITIES = {"macs": "MACs", "params": "parameters"}


@dataclass(frozen=True)
class Study:
    # The record's name, or the start of the budget's hash.
    name: str
    suites: str
    # The user's own models come first.
    groups: tuple[Group, ...]
    precision: str | None
    # None where every model has one budget.
    record: StudyRecord | None
    questions: tuple[Question, ...]
    # Those that another study shows. They still count among this one's comparisons.
    shown_elsewhere: frozenset[Question] = frozenset()
    # What its budget does not share with those of similar studies.
    differing: str = ""
    # By label, studies are lettered where there are several.
    letter: str = ""
    # What tables call it: its key, or by label its letter, with the precision where that is needed.
    tag: str = ""

    @property
    def spec(self) -> RunSpec:
        """Any one run's, for its data and what the study's budgets share."""
        return max(self.groups, key=lambda group: bool(group.budget_id)).spec

    @property
    def rule(self) -> Rule:
        return self.record.rule if self.record else Rule(budget=self.spec.budget, data=self.spec.data)

    @property
    def key(self) -> str:
        return "-".join(filter(None, [self.name, self.precision]))

    @property
    def by_label(self) -> bool:
        return self.groups[0].by_label

    @property
    def note(self) -> str:
        """Explains its tag."""
        if not self.by_label:
            return f"{'Study' if self.record else 'Budget'} {self.tag}: {self.heading}."
        is_told = "lr" in self.rule.varied_keys or "lr = " in self.differing
        terms = self.heading + ("" if is_told else f", learning rate {self.rule.budget.lr:g}")
        return f"Study {self.tag}: {terms}." if self.tag else f"{terms}."

    @cached_property
    def data_title(self) -> str:
        standard = (protocol.data for protocol in load_paper().protocols.values()) if self.by_label else ()
        return next((each.name for each in standard if each.matches(self.spec.data)), self.spec.data.name)

    @property
    def ranked(self) -> list[Group]:
        return sorted(self.groups, key=lambda group: 1 if group.top1 is None else -group.top1)

    @property
    def has_scores(self) -> bool:
        return any(group.finished for group in self.groups)

    @property
    def has_ranking(self) -> bool:
        return bool(self.rule.search) or any(group.is_published for group in self.groups)

    @property
    def score_notes(self) -> list[str]:
        return mark_notes(mark for group in self.groups for mark in group.marks)

    @property
    def sizes(self) -> str:
        return f"{span_text([group.spec.budget.image_size for group in self.groups])} px"

    @property
    def length(self) -> str:
        epochs = span_text([round(g.spec.steps / g.spec.steps_per_epoch, 1) for g in self.groups])
        return f"{epochs} epoch{'s' * (epochs != '1')}"

    @property
    def is_fine_tuned(self) -> bool:
        return bool(self.spec.init or self.rule.init)

    @property
    def scale(self) -> str:
        parts = [self.data_title, self.sizes, self.length, "fine-tuned" * self.is_fine_tuned, self.precision]
        return ", ".join(filter(None, parts))

    @property
    def matching(self) -> str:
        if not (match := self.rule.match):
            return ""
        model = match.model
        if self.by_label and model in bundled("model"):
            model = load_model(model, self.spec.budget.image_size).label
        return f"{_QUANTITIES[match.quantity]} matched to {model}"

    @property
    def terms(self) -> str:
        """What its rule adds to the budget, and what sets that budget apart."""
        rule, parts, word = self.rule, [], key_text if self.by_label else str
        if rule.search:
            parts.append(f"{' and '.join(map(word, rule.search.axes))} tuned")
        if rule.grid:
            parts.append(f"a grid of {' and '.join(map(word, rule.grid))}")
        return ", ".join(filter(None, [*parts, self.matching, self.differing]))

    @property
    def heading(self) -> str:
        return ", ".join(filter(None, [self.scale, self.terms]))

    @property
    def tuning(self) -> str:
        rule = self.rule
        searched = rule.search.axes if rule.search else {}
        trials = " and ".join(f"{key_text(k)} {', '.join(map(value_text, v))}" for k, v in searched.items())
        search = (
            f"Every model had the same trials, of {trials}, and trained with its best on validation images."
        )
        if "lr" in searched:
            return search
        rate = (
            "Models are compared at each learning rate of the grid, none of which was chosen for them."
            if "lr" in rule.grid
            else f"Every model here had the same learning rate, {rule.budget.lr:g}, not one tuned for it."
        )
        return f"{rate} {search}" if searched else rate

    def settled(self, group: Group) -> Point:
        """What its rule gave the arm: the grid's point, the search's choice and the matched width."""
        width = group.spec.model.arguments.get("embed_dim") if self.rule.match else None
        return group.values | group.chosen | ({"embed_dim": width} if width else {})

    def match_gap(self, group: Group) -> float | None:
        """How far its count lies from the one that `match` aimed for, in percent of that."""
        match, target = self.rule.match, group.found and group.found.arm.match_count
        if not (match and target and group.found):
            return None
        return float(100 * (getattr(group.found.arm.cost, match.quantity) / target - 1))


def find_studies(sources: Sources, against: Sequence[str] = (), *, by_label: bool = False) -> list[Study]:
    names = (name.strip() for each in against for name in each.split(","))
    against = [Path(name).stem if is_path(name) else name for name in names]
    recorded = [
        study
        for found in sources.studies
        if not found.has_one_budget
        for study in _studies(found.record, found.record.suite, group_arms(found), [found], against, by_label)
    ]
    shown = {question.identity for study in recorded for question in study.questions}
    by_budget = [
        replace(study, shown_elsewhere=frozenset(q for q in study.questions if q.identity in shown))
        for study in _by_budget(sources, against, by_label)
    ]
    studies = _told_apart([*recorded, *by_budget])
    _check_baselines(against, studies)
    studies.sort(key=_place)
    return _lettered(studies) if by_label else [replace(study, tag=study.key) for study in studies]


def _place(study: Study) -> tuple[bool, bool, int, str]:
    """Those with a score come first, and of those the user's own and then the longest."""
    images = study.spec.steps * study.spec.budget.batch_size
    return not study.has_scores, not study.groups[0].is_own, -images, study.name


def _lettered(studies: Sequence[Study]) -> list[Study]:
    uses = Counter(study.name for study in studies)
    letters = (
        "".join(each) for length in count(1) for each in product(string.ascii_uppercase, repeat=length)
    )
    of_name = dict(zip(uses, letters, strict=False)) if len(studies) > 1 else dict.fromkeys(uses, "")
    return [
        replace(s, letter=of_name[s.name], tag=of_name[s.name] + f" {s.precision}" * (uses[s.name] > 1))
        for s in studies
    ]


def without_repeats(studies: Sequence[Study]) -> list[Study]:
    """Leave out a budget whose runs and comparisons the studies with records all show."""

    def runs(study: Study) -> set[str]:
        return {run.spec.name for group in study.groups for run in (*group.finished, *group.unfinished)}

    shown = {name for study in studies if study.record for name in runs(study)}
    return [s for s in studies if s.record or runs(s) - shown or set(s.questions) - s.shown_elsewhere]


def _check_baselines(against: Sequence[str], studies: Sequence[Study]) -> None:
    known = sorted({group.spec.model.name for study in studies for group in study.groups})
    for name in against:
        if name not in known:
            fix = suggest(name, known, f"They hold {', '.join(known) or 'none'}.")
            raise InputError(f"--against {name!r}: these folders hold no model of that name. {fix}")


def _by_budget(sources: Sources, against: Sequence[str], by_label: bool) -> Iterator[Study]:
    plain = [found for found in sources.studies if found.has_one_budget]
    published = [run for found in plain for arm in found.arms if arm.is_published for run in arm.runs]
    suites, groups = defaultdict(set), defaultdict(list)
    for run in sources.by_budget:
        suites[run.spec.budget_id].add(run.spec.suite)
    for group in group_runs(distinct([*published, *sources.by_budget]), plain, by_suite=False):
        groups[group.spec.budget_id].append(group)
    for budget_id in sorted(groups):
        askers = [f for f in plain if any(r.spec.budget_id == budget_id for a in f.arms for r in a.runs)]
        names = suites[budget_id] | {found.record.suite for found in askers}
        yield from _studies(None, ", ".join(sorted(names)), groups[budget_id], askers, against, by_label)


def _studies(
    record: StudyRecord | None,
    suites: str,
    groups: list[Group],
    askers: Sequence[FoundStudy],
    against: Sequence[str],
    by_label: bool,
) -> Iterator[Study]:
    """One for each precision, unless that is what the grid varies."""
    name = record.name if record else groups[0].spec.budget_id[:6]
    used = (
        set() if record and "precision" in record.rule.grid else {g.precision for g in groups if g.precision}
    )
    precisions: list[str | None] = [*sorted(used)]
    for precision in precisions or [None]:
        # A model with no finished run has no precision yet, and shows as absent in each study.
        alike = [group for group in groups if not precision or group.precision in (precision, None)]
        own = named(alike, by_label=by_label)
        own.sort(key=lambda group: not group.is_own)
        questions = questions_about(own, askers, against, record.rule.grid if record else None)
        yield Study(name, suites, tuple(own), precision, record, tuple(questions))


def _told_apart(studies: Sequence[Study]) -> list[Study]:
    """Budgets are similar if they belong to one suite, or are as long on the same data."""

    def values(study: Study) -> Point:
        return study.rule.budget.model_dump(mode="json", exclude={"precision"})

    def length(study: Study) -> object:
        budget = study.rule.budget
        return study.spec.data.name, budget.image_size, budget.epochs, budget.steps

    def set_apart(study: Study) -> Study:
        rule, suites = study.rule, set(study.suites.split(", "))
        peers = [s for s in studies if suites & set(s.suites.split(", ")) or length(s) == length(study)]
        own = differing(values(study), [values(peer) for peer in peers])
        return replace(
            study, differing=values_text({k: v for k, v in own.items() if k not in rule.varied_keys})
        )

    return [set_apart(study) for study in studies]


def span_text(values: Sequence[float]) -> str:
    return " to ".join(f"{value:g}" for value in sorted({min(values), max(values)}))
