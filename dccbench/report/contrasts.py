"""Which differences between a study's arms are taken, and which question each answers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from dccbench.report.inference import DEFAULT_MARGIN
from dccbench.report.rows import Row, grouped
from dccbench.report.studies import Study
from dccbench.report.words import key_text, value_text, values_text
from dccbench.spec.files import digest
from dccbench.spec.presets import bundled
from dccbench.spec.study import Contrast, Point, Questions
from dccbench.spec.suite_file import read_suite_file

OTHERS = "How do the other models compare?"
# On an axis with more values than this, only neighbours are compared.
MOST_VALUES_IN_ALL_PAIRS = 5
_ANCHORS = ("dccnet_ti", "dccnet_nano")

Terms = Sequence[tuple[Row, float]]
# What a record asks, and the networks of its arms.
Asker = tuple[Questions, set[str]]


def contrast(question: str, name: str, terms: Terms, margin: float) -> Row:
    """Return a row for the sum of some arms' scores, each times its weight. Above zero, `lead` is better."""
    lead = next(arm for arm, weight in terms if weight > 0)
    return {
        "key": lead["key"],
        "question": question,
        "comparison": name,
        "terms": tuple(terms),
        "margin": margin,
        "lead": lead,
        # Equal for the same difference, whichever way round it is taken.
        "identity": frozenset(frozenset((arm["arm"], sign * w) for arm, w in terms) for sign in (1, -1)),
    }


def pair(question: str, first: Row, second: Row, margin: float) -> Row:
    return contrast(
        question, f"{first['title']} against {second['title']}", [(first, 1), (second, -1)], margin
    )


def bundled_contrasts() -> dict[str, list[Contrast]]:
    """Return, by suite, those that its own models answer."""
    files = {name: read_suite_file(path) for name, path in bundled("suite").items()}
    return {
        name: [each for each in file.contrasts if each.weights.keys() <= {m.known_as for m in file.models}]
        for name, file in files.items()
    }


def margin_of(study: Study) -> float:
    return min(filter(None, (record.questions.margin for record in study.records)), default=DEFAULT_MARGIN)


def contrasts_of(
    study: Study, arms: Sequence[Row], against: Sequence[str], of_suites: Mapping[str, Sequence[Contrast]]
) -> list[Row]:
    """`against` replaces the records' own.

    Where a budget alone joins the arms, those that no record asks about get the bundled contrasts
    `of_suites`: their own suite's, and failing that any other's.
    """
    own_suites = [each for record in study.records for each in of_suites.get(record.suite, ())]
    usual = [own_suites, list(itertools.chain(*of_suites.values()))] if study.is_joined else []
    # Borrowed arms, and those that are yet to be launched, are not in the record that asks about them.
    beside = {arm["network"] for arm in arms if arm["is_borrowed"] or not arm["listing"].arm.run_names}
    askers = [(r.questions, {digest(arm.model.identity()) for arm in r.arms} | beside) for r in study.records]
    margin, taken = margin_of(study), set(bundled("model"))
    at_points = (_at_one_point(own, askers, against, usual, margin, taken) for own in _by_point(arms))
    rows = [_with_its_point(study, row) for row in _distinct(itertools.chain(*at_points))]
    rows += _along_axes(study, arms, margin)
    # The published report has those, and here they would only make the user's verdicts stricter.
    rows = [row for row in rows if not all(arm["is_borrowed"] for arm, _ in row["terms"])]
    uses = Counter(row["comparison"] for row in rows)
    return [
        row | {"comparison": f"{row['comparison']} ({row['lead']['title']})"}
        if uses[row["comparison"]] > 1
        else row
        for own in grouped(rows, "question").values()
        for row in own
    ]


def lines_along(arms: Iterable[Row], key: str, values: Sequence[object]) -> list[list[Row]]:
    """Return each model's arms in the axis's order, once for each value of the other keys."""
    lines: dict[tuple[str, str], list[Row]] = {}
    for arm in sorted((a for a in arms if key in a["point"]), key=lambda a: values.index(a["point"][key])):
        lines.setdefault((arm["title"], values_text(_without(arm["point"], key))), []).append(arm)
    return list(lines.values())


def held_text(arm: Row, key: str) -> str:
    """Return the values that stay as they are along its line."""
    return values_text(_without(arm["trained_point"], key))


def _without(point: Point, key: str) -> Point:
    return {other: value for other, value in point.items() if other != key}


def _by_point(arms: Sequence[Row]) -> Iterator[list[Row]]:
    """An arm that lacks a key of the grid stands at each of that key's values."""
    at_point, shapes = grouped(arms, "point_text"), dict.fromkeys(tuple(arm["point"]) for arm in arms)
    points = [own[0]["point"] for own in at_point.values()]
    by_shape = {shape: [point for point in points if tuple(point) == shape] for shape in shapes}
    whole: list[Point] = [{}]
    for own in by_shape.values():
        agreeing = (
            (a, b) for a in whole for b in own if all(a[key] == b[key] for key in a.keys() & b.keys())
        )
        whole = [a | b for a, b in agreeing] or whole
    for point in whole:
        parts = (values_text({key: point.get(key) for key in shape}) for shape in shapes)
        yield sorted((arm for part in parts for arm in at_point[part]), key=lambda arm: arm["arm"])


def _with_its_point(study: Study, row: Row) -> Row:
    arms = [arm for arm, _ in row["terms"]]
    point = {key: value for arm in arms for key, value in arm["point"].items()}
    # Under `match`, the grid's width is the reference model's, and each of the others has its own.
    if any(arm["trained_point"] != arm["point"] for arm in arms):
        where = " against ".join(values_text(arm["trained_point"]) for arm in arms)
    else:
        where = values_text({key: point[key] for key in study.rule.grid if key in point})
    return row | {"comparison": f"{row['comparison']}, at {where}"} if where else row


def _at_one_point(
    arms: Sequence[Row],
    askers: Sequence[Asker],
    against: Sequence[str],
    usual: Sequence[Sequence[Contrast]],
    margin: float,
    taken: set[str],
) -> list[Row]:
    flagged = [arm for arm in arms if arm["name"] in against]
    opposed, asked = list(_against(arms, flagged, margin)), list[Row]()
    for questions, networks in askers:
        listed = [arm for arm in arms if arm["network"] in networks]
        find, own_margin = _finder(listed, arms, taken), questions.margin or DEFAULT_MARGIN
        asked += _resolved(questions.contrasts, find, own_margin)
        if not flagged:
            opposed += _against(listed, [arm for name in questions.against for arm in find(name)], own_margin)
    named = {name for questions, _ in askers for each in questions.contrasts for name in each.weights}
    for offered in usual:
        unasked = {arm["arm"] for arm in _uncovered(arms, [*asked, *opposed]) if arm["name"] not in named}
        answerable = _resolved(offered if unasked else (), _finder((), arms, taken), margin)
        asked += [row for row in answerable if any(arm["arm"] in unasked for arm, _ in row["terms"])]
    baselines = flagged or [arm for arm in arms if not arm["is_custom"]]
    asked += [
        pair(f"How does {arm['title']} compare?", arm, baseline, margin)
        for arm in arms
        for baseline in baselines
        if arm["is_custom"] and arm is not baseline
    ]
    # A baseline is always subtracted, so a contrast that has it the other way round gives way.
    leads = {row["identity"]: row["lead"] for row in reversed(opposed)}
    kept = [row for row in asked if leads.get(row["identity"], row["lead"]) is row["lead"]]
    rows = sorted(_distinct([*kept, *opposed]), key=lambda row: not row["lead"]["is_custom"])
    anchor = min(arms, key=lambda arm: (arm["model"] not in _ANCHORS or arm["is_custom"], arm["model"]))
    return [
        *rows,
        *(pair(OTHERS, arm, anchor, margin) for arm in _uncovered(arms, rows) if arm is not anchor),
    ]


def _finder(listed: Sequence[Row], arms: Sequence[Row], taken: set[str]) -> Callable[[str], list[Row]]:
    """A name means the record's own arm, or else the bundled model, but no user's namesake of that."""

    def find(name: str) -> list[Row]:
        own = [arm for arm in listed if arm["name"] == name and not (name in taken and arm["is_custom"])]
        return own or [arm for arm in arms if arm["name"] == name and arm["is_bundled"]]

    return find


def _resolved(asked: Iterable[Contrast], find: Callable[[str], list[Row]], margin: float) -> Iterator[Row]:
    """Return those whose every model is an arm, finished or not. A name may have several versions."""
    for each in asked:
        for sides in itertools.product(*map(find, each.weights)):
            yield contrast(
                each.question, each.name, list(zip(sides, each.weights.values(), strict=True)), margin
            )


def _against(arms: Sequence[Row], baselines: Sequence[Row], margin: float) -> Iterator[Row]:
    for baseline in baselines:
        question = f"How do the others compare with {baseline['title']}?"
        yield from (pair(question, arm, baseline, margin) for arm in arms if arm is not baseline)


def _uncovered(arms: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
    covered = {arm["arm"] for row in rows for arm, _ in row["terms"]}
    return [arm for arm in arms if arm["arm"] not in covered]


def _distinct(rows: Iterable[Row]) -> list[Row]:
    return [own[0] for own in grouped(rows, "identity").values()]


def _along_axes(study: Study, arms: Sequence[Row], margin: float) -> Iterator[Row]:
    """Return one model at two values of one key, with the other keys held."""
    for key, values in study.rule.grid.items():
        question = f"Does {'the ' * (key == 'lr')}{key_text(key)} matter?"
        for line in lines_along(arms, key, values):
            few = len(values) <= MOST_VALUES_IN_ALL_PAIRS
            for low, high in itertools.combinations(line, 2) if few else itertools.pairwise(line):
                change = " against ".join(value_text(arm["trained_point"][key]) for arm in (high, low))
                held = held_text(high, key)
                name = f"{high['title']}: {key} = {change}" + f", at {held}" * bool(held)
                yield contrast(question, name, [(high, 1), (low, -1)], margin)
