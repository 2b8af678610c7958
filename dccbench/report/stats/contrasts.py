"""Which differences between a study's models are taken, and which question each answers."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dccbench.report.stats.arms import FoundStudy
from dccbench.report.stats.groups import Group
from dccbench.report.stats.values import value_text, values_text
from dccbench.report.stats.verdicts import DEFAULT_MARGIN
from dccbench.spec.presets import bundled
from dccbench.spec.study import Axes, Contrast
from dccbench.spec.suite_file import read_suite_file

OTHERS = "How do the other models compare?"
# On an axis with more values than this, only neighbours are compared.
MOST_VALUES_IN_ALL_PAIRS = 5
_ANCHORS = ("dccnet_ti", "dccnet_nano")


@dataclass(frozen=True, eq=False)
class Question:
    """The sum of these groups' scores, each times its weight. Above zero, what is named first is better."""

    text: str
    name: str
    terms: tuple[tuple[Group, float], ...]
    margin: float = DEFAULT_MARGIN

    @cached_property
    def identity(self) -> frozenset[frozenset[object]]:
        """Equal for the same difference between the same runs, whichever way round it is taken."""
        return frozenset(
            frozenset((g.spec.budget_id, g.network, g.precision, sign * w) for g, w in self.terms)
            for sign in (1, -1)
        )

    @property
    def lead(self) -> Group:
        return next(group for group, weight in self.terms if weight > 0)


def bundled_contrasts() -> dict[str, list[Contrast]]:
    """By suite, those that its own models answer."""
    files = {name: read_suite_file(path) for name, path in bundled("suite").items()}
    return {
        name: [each for each in file.contrasts if each.weights.keys() <= {m.known_as for m in file.models}]
        for name, file in files.items()
    }


def questions_about(
    groups: Sequence[Group], askers: Sequence[FoundStudy], against: Sequence[str], grid: Axes | None
) -> list[Question]:
    """`against` replaces the records' own. `grid` is None for runs that share only a budget."""
    at_point = defaultdict(list)
    for group in groups:
        at_point[values_text(group.values)].append(group)
    questions = [
        replace(question, name=f"{question.name}, at {point}") if point else question
        for point, own in at_point.items()
        for question in _at_one_point(own, askers, against, by_budget=grid is None)
    ]
    margin = _margin(askers)
    questions += [replace(question, margin=margin) for question in _along_axes(groups, grid or {})]
    # The published report has those, and here they would only make the user's verdicts stricter.
    questions = [each for each in questions if not all(group.is_published for group, _ in each.terms)]
    order = list(dict.fromkeys(question.text for question in questions))
    uses = Counter(question.name for question in questions)
    return [
        replace(question, name=f"{question.name} ({question.lead.name})")
        if uses[question.name] > 1
        else question
        for question in sorted(questions, key=lambda question: order.index(question.text))
    ]


def _at_one_point(
    groups: Sequence[Group], askers: Sequence[FoundStudy], against: Sequence[str], *, by_budget: bool
) -> list[Question]:
    margin, flagged = _margin(askers), [group for group in groups if group.spec.model.name in against]
    opposed, contrasts = list(_against(groups, flagged, margin)), list[Question]()
    for asker in askers:
        asked, own_margin = asker.record.questions, _margin([asker])
        networks = [found.arm.model.identity() for found in asker.arms]
        arms = [group for group in groups if group.spec.model.identity() in networks]
        find = _finder(arms, groups)
        contrasts += _resolved(asked.contrasts, find, own_margin)
        if not flagged:
            opposed += _against(arms, [each for name in asked.against for each in find(name)], own_margin)
    if by_budget and (unasked := _uncovered(groups, [*contrasts, *opposed], askers)):
        every = itertools.chain(*bundled_contrasts().values())
        usual = _resolved(every, _finder((), groups), margin)
        contrasts += [each for each in usual if any(group in unasked for group, _ in each.terms)]
    baselines = flagged or [group for group in groups if not group.is_own]
    own = [
        _pair(f"How does {group.model_title} compare?", group, baseline, margin)
        for group in groups
        for baseline in baselines
        if group.is_own and group is not baseline
    ]
    # A baseline is always subtracted, so a contrast that has it the other way round gives way.
    leads = {question.identity: question.lead for question in reversed(opposed)}
    kept = [each for each in (*contrasts, *own) if leads.get(each.identity, each.lead) is each.lead]
    questions = sorted(_distinct([*kept, *opposed]), key=lambda question: not question.lead.is_own)
    anchor = min(groups, key=lambda group: (group.name not in _ANCHORS or group.is_own, group.name))
    rest = _uncovered(groups, questions, ())
    return [*questions, *(_pair(OTHERS, group, anchor, margin) for group in rest if group is not anchor)]


def _margin(askers: Sequence[FoundStudy]) -> float:
    return min(filter(None, (asker.record.questions.margin for asker in askers)), default=DEFAULT_MARGIN)


def _finder(arms: Sequence[Group], groups: Sequence[Group]) -> Callable[[str], list[Group]]:
    """A name means the study's own arm, or else the bundled model, but no user's namesake of that."""

    def find(name: str) -> list[Group]:
        is_taken = name in bundled("model")
        own = [g for g in arms if g.spec.model.name == name and not (is_taken and g.is_own)]
        return own or [group for group in groups if group.spec.model.name == name and group.is_bundled]

    return find


def _resolved(
    contrasts: Iterable[Contrast], find: Callable[[str], list[Group]], margin: float
) -> Iterator[Question]:
    """Return those that have a run, finished or not, of each model. A name may have several versions."""
    for contrast in contrasts:
        for sides in itertools.product(*map(find, contrast.weights)):
            terms = tuple(zip(sides, contrast.weights.values(), strict=True))
            yield Question(contrast.question, contrast.name, terms, margin)


def _against(groups: Sequence[Group], baselines: Sequence[Group], margin: float) -> Iterator[Question]:
    for baseline in baselines:
        text = f"How do the others compare with {baseline.model_title}?"
        yield from (_pair(text, group, baseline, margin) for group in groups if group is not baseline)


def _pair(text: str, first: Group, second: Group, margin: float) -> Question:
    name = f"{first.model_title} against {second.model_title}"
    return Question(text, name, ((first, 1), (second, -1)), margin)


def _uncovered(
    groups: Sequence[Group], questions: Sequence[Question], askers: Sequence[FoundStudy]
) -> list[Group]:
    """Those in no question yet. A record's arm that its contrasts name is left to them."""
    covered = {group for question in questions for group, _ in question.terms}
    named = {name for asker in askers for each in asker.record.questions.contrasts for name in each.weights}
    return [g for g in groups if g not in covered and not (g.found and g.spec.model.name in named)]


def _distinct(questions: Iterable[Question]) -> list[Question]:
    first: dict[object, Question] = {}
    for question in questions:
        first.setdefault(question.identity, question)
    return list(first.values())


def _along_axes(groups: Sequence[Group], grid: Axes) -> Iterator[Question]:
    """One model at two values of one key, with the other keys held."""
    for key, values in grid.items():
        for (_, held), line in lines_along(groups, key, values).items():
            few = len(values) <= MOST_VALUES_IN_ALL_PAIRS
            for low, high in itertools.combinations(line, 2) if few else itertools.pairwise(line):
                change = f"{key} = {value_text(high.values[key])} against {value_text(low.values[key])}"
                name = f"{high.model_title}: {change}" + (f", at {held}" if held else "")
                subject = "the learning rate" if key == "lr" and high.by_label else key
                yield Question(f"Does {subject} matter?", name, ((high, 1), (low, -1)))


def lines_along(
    groups: Sequence[Group], key: str, values: Sequence[object]
) -> dict[tuple[str, str], list[Group]]:
    """Return each model's arms in the axis's order, by its title and the values of the other keys."""
    lines = defaultdict(list)
    for group in sorted(groups, key=lambda group: values.index(group.values[key])):
        held = values_text({other: value for other, value in group.values.items() if other != key})
        lines[group.model_title, held].append(group)
    return lines
