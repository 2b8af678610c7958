"""A question's comparisons, put into a sentence or two that follow their adjusted verdicts."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from dccbench.report.stats.comparisons import Comparison
from dccbench.report.stats.marks import marked
from dccbench.report.stats.verdicts import Verdict

# More are counted, and not named.
MOST_NAMED = 3
_TURNED: dict[Verdict, Verdict] = {"better": "worse", "worse": "better"}
_RELATIONS: dict[Verdict, str] = {
    "better": "is better than",
    "worse": "is worse than",
    "equal": "is level with",
    "not separable": "cannot be told, over these seeds, from",
    "too few seeds": "has too few seeds to be told from",
}


def answer(question: str, comparisons: Sequence[Comparison]) -> str:
    measured = [each for each in comparisons if each.judgement.verdict != "not measured"]
    if not measured:
        return "Not measured: no seed has finished for every model."
    pending = " Some comparisons are not measured yet." * (len(measured) < len(comparisons))
    is_closed = question.startswith("Does ") and question.endswith((" help?", " matter?"))
    if not is_closed and (subject := _common_model(measured)):
        return _of_one_model(subject, measured) + pending
    if not (clear := _with(measured, "better", "worse")):
        return _of_none(measured, "No. " * is_closed) + pending
    if is_closed and question.endswith(" help?"):
        return _of_help(measured) + pending
    if is_closed:
        return f"Yes, by {_size(clear)}{_share(clear, measured)}.{pending}"
    return _listed(clear, measured) + pending


def _with(comparisons: Sequence[Comparison], *verdicts: Verdict) -> list[Comparison]:
    return [each for each in comparisons if each.judgement.verdict in verdicts]


def _points(comparisons: Sequence[Comparison], means: Sequence[float], form: str) -> str:
    ends = dict.fromkeys(format(mean, form).replace("-", "−") for mean in (min(means), max(means)))
    said = marked(f"{' to '.join(ends)} points", (mark for each in comparisons for mark in each.marks))
    # A bare signed range would read as a confidence interval.
    return f"{len(means)} differences, from {said}" if len(ends) > 1 and "+" in form else said


def _size(comparisons: Sequence[Comparison]) -> str:
    return _points(comparisons, [abs(each.difference.mean or 0) for each in comparisons], ".1f")


def _signed(comparisons: Sequence[Comparison]) -> str:
    return _points(comparisons, [each.difference.mean or 0 for each in comparisons], "+z.1f")


def _share(some: Sequence[Comparison], every: Sequence[Comparison]) -> str:
    return f" in {len(some)} of {len(every)} comparisons" if len(some) < len(every) else ""


def _of_none(comparisons: Sequence[Comparison], no: str) -> str:
    verdicts = {each.judgement.verdict for each in comparisons}
    if verdicts == {"equal"}:
        margin = max(each.question.margin for each in comparisons)
        return f"{no}Any difference is within ± {_points(comparisons, [margin], 'g')}."
    if verdicts == {"too few seeds"}:
        return f"Too few seeds to tell ({_signed(comparisons)})."
    return f"No clear effect shows over these seeds ({_signed(comparisons)})."


def _of_help(comparisons: Sequence[Comparison]) -> str:
    gains, losses = _with(comparisons, "better"), _with(comparisons, "worse")
    if gains and losses:
        return (
            f"It depends. It gains {_size(gains)}{_share(gains, comparisons)}, "
            f"and costs {_size(losses)} in {len(losses)}."
        )
    clear = gains or losses
    rest = [each for each in comparisons if each.judgement.verdict not in ("better", "worse")]
    lead = "Yes, by" if gains else "No, it costs"
    said = f"{lead} {_size(clear)}{_share(clear, comparisons)}."
    if not rest:
        return said
    outcome = "level" if len(_with(rest, "equal")) == len(rest) else "not settled"
    return f"{said} The {'others are' if rest[1:] else 'other is'} {outcome} ({_signed(rest)})."


def _listed(clear: Sequence[Comparison], every: Sequence[Comparison]) -> str:
    largest = sorted(clear, key=lambda each: -abs(each.difference.mean or 0))[:MOST_NAMED]
    named = " ".join(
        f"{each.question.name}: {each.judgement.verdict} by {_size([each])}." for each in largest
    )
    count = f"{len(clear)} of {len(every)} comparisons show{'s' * (len(clear) == 1)} a clear difference. "
    return count * (len(largest) < len(every)) + named


def _sides(comparison: Comparison) -> list[str]:
    """The titles of two models, with the one that is named first in front. Else nothing."""
    terms = sorted(comparison.question.terms, key=lambda term: -term[1])
    titles = [group.model_title for group, _ in terms]
    return titles if [weight for _, weight in terms] == [1, -1] and titles[0] != titles[1] else []


def _common_model(comparisons: Sequence[Comparison]) -> str | None:
    pairs = [_sides(each) for each in comparisons]
    return next((title for title in pairs[0] if all(title in pair for pair in pairs)), None)


def _of_one_model(subject: str, comparisons: Sequence[Comparison]) -> str:
    by_verdict: dict[Verdict, dict[str, list[Comparison]]] = defaultdict(lambda: defaultdict(list))
    settings: Counter[str] = Counter()
    for each in comparisons:
        (first, second), verdict = _sides(each), each.judgement.verdict
        rival = second if first == subject else first
        by_verdict[verdict if first == subject else _TURNED.get(verdict, verdict)][rival].append(each)
        settings[rival] += 1

    def gap(own: Sequence[Comparison], verdict: Verdict) -> str:
        if verdict in _TURNED:
            return f"by {_size(own)}"
        leads = [(each.difference.mean or 0) * (1 if _sides(each)[0] == subject else -1) for each in own]
        return _points(own, leads, "+z.1f")

    def rivals(verdict: Verdict) -> str:
        found = by_verdict[verdict]
        if len(found) > MOST_NAMED:
            every = [each for own in found.values() for each in own]
            somewhere = " at some settings" * (len(every) < sum(settings[rival] for rival in found))
            return f"{len(found)} other models{somewhere} ({gap(every, verdict)})"
        *earlier, last = (
            f"{rival}{f' at {len(own)} of {settings[rival]} settings' * (settings[rival] > 1)} "
            f"({gap(own, verdict)})"
            for rival, own in found.items()
        )
        return f"{', '.join(earlier)} and {last}" if earlier else last

    said = [f"{words} {rivals(verdict)}." for verdict, words in _RELATIONS.items() if verdict in by_verdict]
    return f"{subject} {' It '.join(said)}"
