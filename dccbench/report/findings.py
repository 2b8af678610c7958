"""What the runs show, in sentences: each question's answer, and the page's opening."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dccbench.report.arms import spans_sizes
from dccbench.report.contrasts import bundled_contrasts
from dccbench.report.data import ReportData
from dccbench.report.marks import mark_notes, marked
from dccbench.report.rows import Row, grouped
from dccbench.report.scaling.findings import QUESTION, growth_answer
from dccbench.report.sizes import PREDICTS, size_pairs
from dccbench.report.studies import Study
from dccbench.report.tables.table import Table
from dccbench.report.words import counted, listed, seeds_text, signed, span_text

# Of the leading study's questions, and of the other studies, in the opening.
MOST_IN_THE_OPENING = 3
# An answer with more comparisons quotes the first, and counts their verdicts.
MOST_QUOTED, MOST_QUOTED_IN_THE_OPENING = 5, 2
LIKE_FOR_LIKE = "Is the paper's CIFAR-100 comparison like for like?"
OUTSIDE_WEIGHTS = "Do outside weights reach Table 1's top-1?"
ONE_READING = (
    "The default gate is one reading of the paper, and sees only the top row of tokens. "
    "A spatial gate sees them all."
)
_SENTENCES = {
    "better": "{comparison}: better ({difference}).",
    "worse": "{comparison}: worse ({difference}).",
    "equal": "{comparison}: equal within ± {margin:g} ({difference}).",
    "not separable": "{comparison}: not separable over these seeds ({difference}).",
    "too few seeds": "{comparison}: too few seeds to tell ({difference}).",
}
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    # The id of the part of the page that has its evidence.
    anchor: str
    comparisons: Sequence[Row] = ()


@dataclass(frozen=True)
class Opening:
    # The study that it tells of. None until a run has finished.
    study: Study | None
    compared: str
    findings: list[Finding]
    notes: list[str]


def findings_of(data: ReportData, study: Study) -> list[Finding]:
    questions = grouped(data.comparisons_of(study), "question")
    return [
        Finding(question, answer(own), "-".join(["question", *study.tag.split(), str(number)]), own)
        for number, (question, own) in enumerate(questions.items(), start=1)
    ]


def answer(comparisons: Sequence[Row], most: int = MOST_QUOTED) -> str:
    """Return a sentence for each, in the order asked, with the signs that the plots and tables have."""
    if not (measured := [row for row in comparisons if row["seeds"]]):
        return "Not measured: no seed has finished for every model."
    said = [
        _SENTENCES[row["adjusted_verdict"]].format_map(
            row | {"difference": marked(f"{signed(row['difference'], 1)} points", row["marks"])}
        )
        for row in (measured if len(measured) <= most else measured[:1])
    ]
    if len(said) < len(comparisons):
        said.append(f"Of the {len(comparisons)} comparisons: {_tally(comparisons)}.")
    return " ".join(said)


def _tally(comparisons: Sequence[Row]) -> str:
    verdicts = Counter(row["adjusted_verdict"] for row in comparisons)
    return listed(f"{verdicts[each]} {each}" for each in (*_SENTENCES, "not measured") if verdicts[each])


def unanswered(findings: Mapping[str, Sequence[Finding]]) -> dict[str, str]:
    """Return each bundled suite's question that no study has, with the suites that answer it."""
    asked, suites = {finding.question for own in findings.values() for finding in own}, defaultdict(set)
    for suite, contrasts in bundled_contrasts().items():
        for contrast in contrasts:
            suites[contrast.question].add(suite)
    return {text: " or ".join(sorted(names)) for text, names in suites.items() if text not in asked}


def rests_on_one_reading(comparisons: Sequence[Row]) -> bool:
    """Whether DCCNet's default gate is on one side of a measured difference, and does not cancel out."""

    def has_it(arm: Row) -> bool:
        model = arm["spec"].model
        return bool(model.architecture == "dccnet" and model.arguments.get("squeeze") != "spatial")

    return any(row["seeds"] and sum(w for arm, w in row["terms"] if has_it(arm)) for row in comparisons)


def study_text(data: ReportData, study: Study) -> str:
    """Return the scale and the tuning that its findings rest on, and who leads it."""
    arms = data.arms_of(study)
    models, scored = grouped(arms, "title"), [arm for arm in arms if arm["seeds"]]
    size = _size_text(arms)
    subject = f"{len(models)} models{size and f' of {size}'}" if len(models) > 1 else arms[0]["title"]
    setting = f"{subject} on {study.data_title} at {study.sizes} for {study.length}"
    if not scored:
        return f"This study is planned for {setting}. No {'final ' * bool(study.searched)}run has finished."
    seeds = seeds_text(scored)
    rule = listed([seeds, "one untuned learning rate" * ("lr" not in study.rule.varied_keys), study.terms])
    verb = "fine-tunes" if study.rule.init else "trains"
    said = [f"This study {verb} {setting} ({rule}).", _progress(data, study), _leader(data, study)]
    return " ".join(filter(None, said))


def standing(data: ReportData, study: Study) -> str:
    """Return the place of the user's model, or else of the baseline, as far as the data can tell."""
    scored = [arm for arm in data.ranked(study) if arm["seeds"]]
    pairs = [row for row in data.comparisons_of(study) if row["seeds"] and len(row["terms"]) == 2]
    duels = grouped((row | {"arm": arm["arm"], "sign": w} for row in pairs for arm, w in row["terms"]), "arm")
    faces_all = (arm for arm in scored if len(duels[arm["arm"]]) == len(scored) - 1 > 1)
    baselines = {name for record in study.records for name in record.questions.against}
    subjects = (arm for arm in faces_all if arm["is_custom"] or arm["name"] in baselines)
    subject = min(subjects, key=lambda arm: not arm["is_custom"], default=None)
    if not subject or subject["seeds"] < 2:
        return ""
    own = duels[subject["arm"]]

    def places(clear: Sequence[Row]) -> str:
        leads = [row["difference"] * row["sign"] > 0 for row in clear]
        best, worst = 1 + leads.count(False), len(scored) - leads.count(True)
        ends = [_ORDINALS[n - 1] if n <= len(_ORDINALS) else f"number {n}" for n in sorted({best, worst})]
        return (" or " if worst == best + 1 else " to ").join(ends)

    alone = places([row for row in own if row["seeds"] > 1 and row["low"] * row["high"] > 0])
    adjusted = places([row for row in own if row["adjusted_verdict"] in ("better", "worse")])
    caution = f", and {adjusted} after allowing for their number" * (adjusted != alone)
    field = f"the {len(scored)} so far" if study.is_incomplete else len(scored)
    return f"{subject['full_title']} is {alone} of {field}, by the 95% intervals of its differences{caution}."


def opening_of(data: ReportData, findings: Mapping[str, Sequence[Finding]], audit: Table) -> Opening:
    """Only the project's own report opens with the audit of the paper."""
    unlike = [row["finding"] for row in audit.rows if row["is_about_table_2"] and data.is_published]
    general = [Finding(LIKE_FOR_LIKE, " ".join(["No.", *unlike]), "audit")] if unlike else []
    if data.protocols.weights_scores:
        general.append(Finding(OUTSIDE_WEIGHTS, _outside_weights_answer(data), "audit"))
    if data.sweep_of_dcc:
        general.append(Finding(QUESTION, growth_answer(data.sweep_of_dcc), "scaling"))
    scored = [study for study in data.studies.values() if study.has_scores]
    if not scored:
        nothing = "No run has finished yet" if data.studies else "These folders hold no runs"
        rest = (
            ", so the only scores are of outside weights"
            if data.outside_scores
            else ", so none has an accuracy"
        )
        return Opening(None, f"{nothing}{rest}.", general, [])

    pairs = size_pairs(data)

    def measured(study: Study) -> list[Finding]:
        return [each for each in findings[study.key] if any(row["seeds"] for row in each.comparisons)]

    def place(study: Study) -> tuple[bool, ...]:
        """The user's model leads, then the user's runs, a study that compares, and one that has ended."""
        is_users = any(not arm["published"] for arm in data.arms_of(study))
        is_custom = _featured(data, study)["is_custom"]
        return not is_custom, not is_users, not measured(study), study.is_incomplete

    def size(study: Study) -> int:
        return max(arm["params"] or 0 for arm in data.arms_of(study))

    scored.sort(key=place)
    # The best placed gives way only to its equal that trains larger models on as many images.
    best = scored[0]
    larger = [pair.larger for pair in pairs if best in pair.smaller and pair.larger.images >= best.images]
    leading = min([best, *larger], key=lambda study: (place(study), -size(study)))
    others = [study for study in scored if study is not leading]
    shown = [
        replace(each, answer=_briefly(each.comparisons)) for each in measured(leading)[:MOST_IN_THE_OPENING]
    ]
    for study in [study for study in others if study.searched and measured(study)][:MOST_IN_THE_OPENING]:
        other_size = _size_text(data.arms_of(study)) if spans_sizes([size(study), size(leading)]) else ""
        _add_headline(shown, study, measured(study)[0], standing(data, study), other_size)
    resting = (index for index, each in enumerate(shown) if rests_on_one_reading(each.comparisons))
    if (first := next(resting, None)) is not None and not leading.has_custom_model:
        shown[first] = replace(shown[first], answer=f"{shown[first].answer} {ONE_READING}")
    shown += [Finding(PREDICTS, f"{pair.title}. {pair.answer}", "sizes") for pair in pairs[:1]]
    rows = [*data.arms_of(leading), *(row for each in shown for row in each.comparisons)]
    notes = mark_notes(mark for row in rows for mark in row["marks"])
    return Opening(leading, study_text(data, leading), [*shown, *general], notes)


def _outside_weights_answer(data: ReportData) -> str:
    scored = ((data.paper.row(1, model), each) for model, each in data.protocols.weights_scores.items())
    return " ".join(
        f"{row.method}: {scores.top1:.1f}% from {scores.weights.title}, against the printed {row.top1}."
        for row, scores in sorted(scored, key=lambda each: each[0].method)
        if scores.weights
    )


def _briefly(comparisons: Sequence[Row]) -> str:
    """The opening leaves out what is not measured, and what only repeats the first verdict."""
    measured = [row for row in comparisons if row["seeds"]]
    repeats = len({row["adjusted_verdict"] for row in measured}) == 1
    is_long = len(measured) > MOST_QUOTED_IN_THE_OPENING
    return answer(measured[:1] if is_long and repeats else measured, MOST_QUOTED_IN_THE_OPENING)


def _add_headline(shown: list[Finding], study: Study, first: Finding, place: str, size: str) -> None:
    """Add a further study's first answer, or a model's place in its field.

    Where it takes up a question with the same runs, only what it adds is told, and under that question.
    """
    for index, earlier in enumerate(shown):
        told = [(row["comparison"], row["by_seed"]) for row in earlier.comparisons if row["seeds"]]
        new = [row for row in first.comparisons if (row["comparison"], row["by_seed"]) not in told]
        if len(new) < len(first.comparisons) and not place:
            if added := [row for row in new if row["seeds"]]:
                source = study.suites + " (incomplete)" * study.is_incomplete
                quoted = added if len(added) <= MOST_QUOTED_IN_THE_OPENING else added[:1]
                tally = f" ({_tally(added)})" * (len(quoted) < len(added))
                adds = f"The study {source} adds {counted(len(added), 'comparison')}{tally}."
                both = f"{earlier.answer} {adds} {answer(quoted)}"
                shown[index] = replace(earlier, answer=both, comparisons=[*earlier.comparisons, *new])
            return
    where = listed([study.suites, size, "incomplete" * study.is_incomplete])
    headline = place or _briefly(first.comparisons)
    shown.append(replace(first, question=f"{first.question} ({where})", answer=headline))


def _size_text(arms: Sequence[Row]) -> str:
    millions = [round(arm["params"] / 1e6, 2) for arm in arms if arm["params"]]
    return f"{span_text(millions)} million parameters" if millions and all(millions) else ""


def _featured(data: ReportData, study: Study) -> Row:
    """Return the user's best, or else the best."""
    return min(data.ranked(study), key=lambda arm: (not arm["seeds"], not arm["is_custom"]))


def _leader(data: ReportData, study: Study) -> str:
    arm, rivals = _featured(data, study), sum(bool(each["seeds"]) for each in data.arms_of(study))
    score = marked(f"{arm['top1']:.1f}%", arm["marks"])
    left_out = f", leaving out {counted(arm['failed'], 'failed seed')}" * bool(arm["failed"])
    if rivals == 1:
        return f"{arm['full_title']} reaches a top-1 accuracy of {score}{left_out}."
    if arm["is_custom"]:
        rank = f"ranks {arm['rank']} of {rivals}"
        return f"{arm['full_title']} {rank}, with a top-1 accuracy of {score}{left_out}."
    return f"The highest mean top-1 accuracy is {score} ({arm['full_title']}){left_out}."


def _progress(data: ReportData, study: Study) -> str:
    arms, allowed = data.arms_of(study), counted(len(data.comparisons_of(study)), "comparison")
    ended = sum(all(each.has_ended for each in arm["listings"]) for arm in arms)
    said = f"It is incomplete: {ended} of {len(arms)} have ended all their runs."
    return f"{said} Verdicts allow for {allowed}." if study.is_incomplete else ""
