"""Claims about accuracy, judged by the runs that follow the paper's protocols and by outside weights."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dccbench.records.scores import Scores
from dccbench.report.audit.claim import Claim, given, verdict_of
from dccbench.report.marks import Symbol, marked, marks_on, unlike
from dccbench.report.protocols import TRANSFER_SUITE, Protocols
from dccbench.report.rows import Row
from dccbench.report.words import counted
from dccbench.spec.paper import PaperRow

Z_95 = 1.96


def accuracy_claims(protocols: Protocols) -> list[Claim]:
    checks = (_reductions_alike, _rankings, _leads_under_one_protocol, _accuracy_cells)
    return [claim for check in checks for claim in check(protocols)]


def _with_mark(claim: Claim, protocols: Protocols, rows: Sequence[PaperRow]) -> Claim:
    arms = list(filter(None, (protocols.arm(row.suite, row.model) for row in rows)))
    mixed = unlike([arm["scores"] for arm in arms])
    failed = ", ".join(arm["title"] for arm in arms if arm["failed"])
    published = "dccbench's published runs" * any(arm["published"] for arm in arms)
    reasons = [mixed and f"unlike runs: {mixed}", failed and f"without failed seeds of {failed}", published]
    marks = marks_on(claim.claim, {Symbol.UNLIKE: mixed, Symbol.FAILED: failed, Symbol.PUBLISHED: published})
    return replace(
        claim, measured=marked(claim.measured, marks), note="; ".join(filter(None, [claim.note, *reasons]))
    )


def _standard_error(percent: float, images: int) -> float:
    return math.sqrt(percent * (100 - percent) / images)


def _margin(printed: float, images: int, arm: Row | None, metric: str) -> float:
    """Return how far an arm's mean over seeds, or one score, may lie from a printed score by chance."""
    seed_variance = (arm[f"{metric}_std"] or 0) ** 2 / arm["seeds"] if arm else 0
    return Z_95 * math.sqrt(2 * _standard_error(printed, images) ** 2 + seed_variance)


def _reductions_alike(protocols: Protocols) -> Iterator[Claim]:
    rows = protocols.paper.tables[2].rows
    printed = [given(row.top1) for row in rows]
    images = protocols.paper.protocols[rows[0].suite].data.held_out_images
    error = _standard_error(statistics.fmean(printed), images)
    margin, paper = Z_95 * math.sqrt(2) * error, f"span {max(printed) - min(printed):.1f}"
    note = (
        f"one standard error on {images:,} images is {error:.2f}, so a span under {margin:.2f} ranks nothing"
    )
    verdict = verdict_of(max(printed) - min(printed) <= margin)
    yield Claim("Table 3: the printed top-1 is alike for every r", paper, "", verdict, note)
    claim = "Table 3: top-1 is alike for every r"
    if scores := _mean_scores(protocols, rows):
        span = max(scores) - min(scores)
        claimed = Claim(claim, paper, f"span {span:.2f}", verdict_of(span <= margin), note)
        yield _with_mark(claimed, protocols, rows)
    else:
        yield Claim(claim, paper, "", "not measured")


def _mean_scores(protocols: Protocols, rows: Sequence[PaperRow]) -> list[float]:
    """Return each row's top-1, or nothing unless every row has one."""
    arms = [protocols.arm(row.suite, row.model) for row in rows]
    scores = [arm["top1"] for arm in arms if arm and arm["seeds"]]
    return scores if len(scores) == len(rows) else []


def _rankings(protocols: Protocols) -> Iterator[Claim]:
    paper = protocols.paper
    ours = paper.row(1, "dccnet_ti")
    others = [row for row in paper.tables[0].rows if row.model != "dccnet_ti" and not row.added]
    for name, rivals in (("GFNet-Ti", [paper.row(1, "gfnet_ti")]), ("every other row", others)):
        claim = f"Table 1: DCCNet's top-1 is above {name}"
        printed = f"by {given(ours.top1) - max(given(row.top1) for row in rivals):.1f}"
        if not (scores := _mean_scores(protocols, [ours, *rivals])):
            yield Claim(claim, printed, "", "not measured", "the paper's baselines had other recipes")
        else:
            lead = scores[0] - max(scores[1:])
            claimed = Claim(claim, printed, f"by {lead:.2f}", verdict_of(lead > 0), "means under one budget")
            yield _with_mark(claimed, protocols, [ours, *rivals])


def _leads_under_one_protocol(protocols: Protocols) -> Iterator[Claim]:
    """The paper sets a fine-tuned DCCNet against baselines that it trained from scratch at 32 px."""
    paper = protocols.paper
    ours = given(paper.row(2, "dccnet_ti").top1)
    images = paper.protocols[TRANSFER_SUITE].data.held_out_images
    for row in (row for row in paper.tables[1].rows if row.suite == TRANSFER_SUITE):
        printed = paper.row(2, row.model)
        name, theirs = printed.method, given(printed.top1)
        claim = f"Table 2: DCCNet's lead over {name} owes nothing to the protocol"
        both = f"{ours:.2f} against {theirs:.2f}"
        arm = protocols.arm(row.suite, row.model)
        if not (arm and arm["seeds"]):
            yield Claim(claim, both, "", "not measured", f"the suite {TRANSFER_SUITE} measures this")
            continue
        gain, margin = arm["top1"] - theirs, _margin(theirs, images, arm, "top1")
        # So short a budget can show a gain, but not that there is none.
        shown = gain > margin
        found = (
            f"that is {gain:.2f} above its printed score, where the printed lead is {ours - theirs:.2f}"
            if shown
            else "that is not clearly above its printed score, but a longer budget might be"
        )
        note = (
            f"{name} at {protocols.label(row.suite)}: {found} (margin ± {margin:.2f}, "
            f"seeds: {arm['seeds']}). This does not rank the two models, "
            "since DCCNet's score is the paper's, from another budget and other pre-training"
        )
        measured = Claim(
            claim, both, f"{name} {arm['top1']:.2f}", "differs" if shown else "not measured", note
        )
        if shown:
            epochs = counted(f"{arm['spec'].budget.epochs:g}", "epoch")
            seeds, failed = counted(arm["seeds"], "seed"), arm["failed"]
            finding = (
                f"Fine-tuned here for {epochs}, the baseline {name} reaches "
                f"{arm['top1']:.1f}% ({seeds}{f', leaving out {failed} that failed' * bool(failed)}), "
                f"{gain:.1f} points above its printed score. "
                f"DCCNet's printed lead over it is {ours - theirs:.1f}."
            )
            measured = replace(measured, weight="major", finding=finding, is_about_table_2=True)
        yield _with_mark(measured, protocols, [row])


def _accuracy_cells(protocols: Protocols) -> Iterator[Claim]:
    # An added row with a printed score repeats a baseline under the recipe that its score came from.
    repeated = [
        (f"Table {table.number}, {row.method}", row)
        for table in protocols.paper.tables
        for row in table.rows
        if row.added and protocols.arm(row.suite, row.model)
    ]
    for place, row in [*protocols.paper.printed_rows(), *repeated]:
        arm = protocols.arm(row.suite, row.model)
        images = protocols.paper.protocols[row.suite].data.held_out_images
        is_of_table_1 = row in protocols.paper.tables[0].rows and not row.added
        outside = protocols.weights_scores.get(row.model) if is_of_table_1 else None
        for key, name in (("top1", "top-1"), ("top5", "top-5")):
            if (printed := getattr(row, key)) is None:
                continue
            if outside:
                yield _of_outside_weights(f"{place}: {name} of outside weights", printed, outside, key)
            if not (arm and arm["seeds"]):
                if not outside:
                    yield Claim(f"{place}: {name}", str(printed), "", "not measured")
                continue
            mean, margin = arm[key], _margin(printed, images, arm, key)
            note = f"margin ± {margin:.2f}, seeds: {arm['seeds']}"
            verdict = verdict_of(abs(mean - printed) <= margin)
            claim = Claim(f"{place}: {name}", str(printed), f"{mean:.2f}", verdict, note)
            yield _with_mark(claim, protocols, [row])


def _of_outside_weights(claim: str, printed: float, scores: Scores, metric: str) -> Claim:
    assert scores.weights, "only a run's own scores name no weights"
    score, margin = getattr(scores, metric), _margin(printed, scores.evaluated, None, metric)
    note = f"margin ± {margin:.2f}, {scores.weights.title}"
    return Claim(claim, str(printed), f"{score:.2f}", verdict_of(abs(score - printed) <= margin), note)
