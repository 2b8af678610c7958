"""A study as a whole: what its arms share, and the words that tell it from the others."""

import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, product

from dccbench.records.study import Rule, StudyRecord
from dccbench.report.words import counted, differing, key_text, listed, span_text, value_text, values_text
from dccbench.spec.model import load_model
from dccbench.spec.presets import bundled
from dccbench.spec.run import RunSpec

_QUANTITIES = {"macs": "MACs", "params": "parameters"}


@dataclass(frozen=True, eq=False)
class Study:
    """The arms that may be compared: those of one rule, in one precision."""

    # The record's name, or the start of the budget's hash.
    name: str
    precision: str | None
    rule: Rule
    # Several where the rule is a budget alone, which joins every suite that has it.
    records: tuple[StudyRecord, ...]
    is_joined: bool
    # One for each arm.
    specs: tuple[RunSpec, ...]
    data_title: str
    has_scores: bool
    has_custom_model: bool
    is_incomplete: bool
    # What its budget does not share with those of similar studies.
    differing: str = ""
    # The keys of its grid or search that have other values in another study of its suite.
    differing_axes: tuple[str, ...] = ()
    # What tables call it where there are several: a letter, with the precision if that is needed.
    tag: str = ""

    @property
    def key(self) -> str:
        return "-".join(filter(None, [self.name, self.precision]))

    @property
    def suites(self) -> str:
        return ", ".join(sorted({record.suite for record in self.records}))

    @property
    def searched(self) -> list[str]:
        return list(self.rule.search.axes) if self.rule.search else []

    @property
    def sizes(self) -> str:
        return f"{span_text([spec.budget.image_size for spec in self.specs])} px"

    @property
    def length(self) -> str:
        if all(spec.budget.steps for spec in self.specs):
            return counted(span_text([spec.steps for spec in self.specs]), "step")
        return counted(
            span_text([round(spec.steps / spec.steps_per_epoch, 2) for spec in self.specs]), "epoch"
        )

    @property
    def images(self) -> int:
        """How many a run trains on."""
        return self.specs[0].steps * self.specs[0].budget.batch_size

    @property
    def matching(self) -> str:
        if not (match := self.rule.match):
            return ""
        labels = (arm.model.label for arm in self.records[0].arms if arm.model.name == match.model)
        label = next(labels, None)
        if not label and match.model in bundled("model"):
            label = load_model(match.model, self.rule.budget.image_size).label
        return f"{_QUANTITIES[match.quantity]} matched to {label or match.model}"

    @property
    def terms(self) -> str:
        """What its rule adds to the budget, and what sets that budget apart."""
        searched, grid = (
            " and ".join(map(self._axis_text, keys)) for keys in (self.searched, self.rule.grid)
        )
        return listed(
            [searched and f"{searched} tuned", grid and f"a grid of {grid}", self.matching, self.differing]
        )

    def _axis_text(self, key: str) -> str:
        values = "/".join(map(value_text, self.rule.axes[key]))
        return key_text(key) + f" ({values})" * (key in self.differing_axes)

    @property
    def start(self) -> str:
        return "fine-tuned" * bool(self.rule.init)

    @property
    def heading(self) -> str:
        return listed([self.data_title, self.sizes, self.length, self.start, self.precision, self.terms])

    @property
    def rate(self) -> str:
        """Its one learning rate, unless the heading tells of that."""
        is_told = "lr" in self.rule.varied_keys or f"lr = {value_text(self.rule.budget.lr)}" in self.differing
        return "" if is_told else f"learning rate {self.rule.budget.lr:g}"

    @property
    def note(self) -> str:
        """The sentence under a table that explains its tag."""
        name = f"Study {self.tag} ({self.suites})" if self.tag else self.suites
        return f"{name}: {listed([self.heading, self.rate])}.{' It is incomplete.' * self.is_incomplete}"


def in_order(studies: Sequence[Study]) -> list[Study]:
    """Return them told apart and tagged. Those with a score lead: the user's own, and then the longest."""

    def place(study: Study) -> tuple[bool, bool, int, str]:
        return not study.has_scores, not study.has_custom_model, -study.images, study.name

    studies = sorted(_told_apart(studies), key=place)
    uses = Counter(study.name for study in studies)
    letters = ("".join(each) for size in count(1) for each in product(string.ascii_uppercase, repeat=size))
    of_name = dict(zip(uses, letters, strict=False)) if len(studies) > 1 else dict.fromkeys(uses, "")
    return [replace(s, tag=of_name[s.name] + f" {s.precision}" * (uses[s.name] > 1)) for s in studies]


def _told_apart(studies: Sequence[Study]) -> list[Study]:
    """Budgets are similar if they belong to one suite, or are as long on the same data."""
    budgets = {study: study.rule.budget.model_dump(mode="json", exclude={"precision"}) for study in studies}
    suites = {study: frozenset(record.suite for record in study.records) for study in studies}
    lengths = {
        s: (s.rule.data.name, *map(budgets[s].get, ("image_size", "epochs", "steps"))) for s in studies
    }

    @cache
    def among(own_suites: frozenset[str], length: object) -> dict[Study, str]:
        peers = [study for study in studies if own_suites & suites[study] or lengths[study] == length]
        return {
            study: values_text(
                {key: value for key, value in own.items() if key not in study.rule.varied_keys}
            )
            for study, own in zip(peers, differing([budgets[peer] for peer in peers]), strict=True)
        }

    def own_axes(study: Study) -> tuple[str, ...]:
        """A search or grid that was widened for only some of its models leaves both studies standing."""
        others = [each.rule.axes for each in studies if suites[study] & suites[each]]
        return tuple(
            key for key, own in study.rule.axes.items() if any(a.get(key, own) != own for a in others)
        )

    return [
        replace(study, differing=among(suites[study], lengths[study])[study], differing_axes=own_axes(study))
        for study in studies
    ]
