"""Claims about accuracy, judged by the runs that follow the paper's protocols."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dccbench.report.audit.claim import Claim, given, verdict_of
from dccbench.report.stats.marks import Symbol, marked, marks_on
from dccbench.report.stats.protocols import TRANSFER_SUITE, ProtocolRuns
from dccbench.report.stats.unlike import differences, training_conditions
from dccbench.spec.paper import PaperRow

Z_95 = 1.96


def accuracy_claims(protocol_runs: ProtocolRuns) -> list[Claim]:
    checks = (_reductions_alike, _rankings, _leads_under_one_protocol, _accuracy_cells)
    return [claim for check in checks for claim in check(protocol_runs)]


def _with_mark(claim: Claim, protocol_runs: ProtocolRuns, rows: Sequence[PaperRow]) -> Claim:
    groups = list(filter(None, (protocol_runs.group(row.suite, row.model) for row in rows)))
    unlike = differences((each for g in groups for each in training_conditions(g.finished)), hashes=False)
    failed = ", ".join(group.title for group in groups if group.failed_seeds)
    notes = [claim.note, unlike and f"unlike runs: {unlike}", failed and f"without failed seeds of {failed}"]
    marks = marks_on(claim.claim, {Symbol.UNLIKE: unlike, Symbol.FAILED: failed})
    return replace(claim, measured=marked(claim.measured, marks), note="; ".join(filter(None, notes)))


def _standard_error(percent: float, images: int) -> float:
    return math.sqrt(percent * (100 - percent) / images)


def _margin(printed: float, images: int, scores: Sequence[float]) -> float:
    """How far a mean over seeds may lie from a printed score by chance."""
    seed_variance = statistics.variance(scores) / len(scores) if len(scores) > 1 else 0
    return Z_95 * math.sqrt(2 * _standard_error(printed, images) ** 2 + seed_variance)


def _reductions_alike(protocol_runs: ProtocolRuns) -> Iterator[Claim]:
    rows = protocol_runs.paper.tables[2].rows
    printed = [given(row.top1) for row in rows]
    images = protocol_runs.paper.protocols[rows[0].suite].data.held_out_images
    error = _standard_error(statistics.fmean(printed), images)
    margin, paper = Z_95 * math.sqrt(2) * error, f"span {max(printed) - min(printed):.1f}"
    note = (
        f"one standard error on {images:,} images is {error:.2f}, so a span under {margin:.2f} ranks nothing"
    )
    verdict = verdict_of(max(printed) - min(printed) <= margin)
    yield Claim("Table 3: the printed top-1 is alike for every r", paper, "", verdict, note)
    claim = "Table 3: top-1 is alike for every r"
    if scores := _mean_scores(protocol_runs, rows):
        span = max(scores) - min(scores)
        claimed = Claim(claim, paper, f"span {span:.2f}", verdict_of(span <= margin), note)
        yield _with_mark(claimed, protocol_runs, rows)
    else:
        yield Claim(claim, paper, "", "not measured")


def _mean_scores(protocol_runs: ProtocolRuns, rows: Sequence[PaperRow]) -> list[float]:
    """Return each row's top-1, or nothing unless every row has one."""
    groups = [protocol_runs.group(row.suite, row.model) for row in rows]
    scores = [group.top1 for group in groups if group and group.top1 is not None]
    return scores if len(scores) == len(rows) else []


def _rankings(protocol_runs: ProtocolRuns) -> Iterator[Claim]:
    paper = protocol_runs.paper
    ours, others = (
        paper.row(1, "dccnet_ti"),
        [row for row in paper.tables[0].rows if row.model != "dccnet_ti" and not row.added],
    )
    for name, rivals in (("GFNet-Ti", [paper.row(1, "gfnet_ti")]), ("every other row", others)):
        claim = f"Table 1: DCCNet's top-1 is above {name}"
        printed = f"by {given(ours.top1) - max(given(row.top1) for row in rivals):.1f}"
        if not (scores := _mean_scores(protocol_runs, [ours, *rivals])):
            yield Claim(claim, printed, "", "not measured", "the paper's baselines had other recipes")
        else:
            lead = scores[0] - max(scores[1:])
            claimed = Claim(claim, printed, f"by {lead:.2f}", verdict_of(lead > 0), "means under one budget")
            yield _with_mark(claimed, protocol_runs, [ours, *rivals])


def _leads_under_one_protocol(protocol_runs: ProtocolRuns) -> Iterator[Claim]:
    """The paper sets a fine-tuned DCCNet against baselines that it trained from scratch at 32 px."""
    paper = protocol_runs.paper
    ours = given(paper.row(2, "dccnet_ti").top1)
    images = paper.protocols[TRANSFER_SUITE].data.held_out_images
    for row in (row for row in paper.tables[1].rows if row.suite == TRANSFER_SUITE):
        printed = paper.row(2, row.model)
        name, theirs = printed.method, given(printed.top1)
        claim = f"Table 2: DCCNet's lead over {name} owes nothing to the protocol"
        both = f"{ours:.2f} against {theirs:.2f}"
        group = protocol_runs.group(row.suite, row.model)
        if not group or group.top1 is None:
            yield Claim(claim, both, "", "not measured", f"the suite {TRANSFER_SUITE} measures this")
            continue
        gain, margin = group.top1 - theirs, _margin(theirs, images, [each.top1 for each in group.results])
        # So short a budget can show a gain, but not that there is none.
        shown = gain > margin
        found = (
            f"that is {gain:.2f} above its printed score, where the printed lead is {ours - theirs:.2f}"
            if shown
            else "that is not clearly above its printed score, but a longer budget might be"
        )
        note = (
            f"{name} at {protocol_runs.label(row.suite)}: {found} (margin ± {margin:.2f}, "
            f"seeds: {len(group.results)}). This does not rank the two models, "
            "since DCCNet's score is the paper's, from another budget and other pre-training"
        )
        measured = Claim(
            claim, both, f"{name} {group.top1:.2f}", "differs" if shown else "not measured", note
        )
        if shown:
            epochs, failed = group.spec.budget.epochs, len(group.failed_seeds)
            seeds = f"{len(group.results)} seed{'s' * (len(group.results) > 1)}"
            finding = (
                f"Fine-tuned here for {epochs:g} epoch{'s' * (epochs != 1)}, the baseline {name} reaches "
                f"{group.top1:.1f}% ({seeds}{f', leaving out {failed} that failed' * bool(failed)}), "
                f"{gain:.1f} points above its printed score. "
                f"DCCNet's printed lead over it is {ours - theirs:.1f}."
            )
            measured = replace(measured, weight="major", finding=finding)
        yield _with_mark(measured, protocol_runs, [row])


def _accuracy_cells(protocol_runs: ProtocolRuns) -> Iterator[Claim]:
    # An added row with a printed score repeats a baseline under the recipe that its score came from.
    repeated = [
        (f"Table {table.number}, {row.method}", row)
        for table in protocol_runs.paper.tables
        for row in table.rows
        if row.added and protocol_runs.group(row.suite, row.model)
    ]
    for place, row in [*protocol_runs.paper.printed_rows(), *repeated]:
        group = protocol_runs.group(row.suite, row.model)
        images = protocol_runs.paper.protocols[row.suite].data.held_out_images
        for key, name in (("top1", "top-1"), ("top5", "top-5")):
            if (printed := getattr(row, key)) is None:
                continue
            scores = [getattr(result, key) for result in group.results] if group else []
            if not scores:
                yield Claim(f"{place}: {name}", str(printed), "", "not measured")
                continue
            mean, margin = statistics.fmean(scores), _margin(printed, images, scores)
            note = f"margin ± {margin:.2f}, seeds: {len(scores)}"
            verdict = verdict_of(abs(mean - printed) <= margin)
            claim = Claim(f"{place}: {name}", str(printed), f"{mean:.2f}", verdict, note)
            yield _with_mark(claim, protocol_runs, [row])
