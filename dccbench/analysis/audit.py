"""The paper's checkable claims, each with a computed verdict. docs/audit.md gives the rules."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal

import torch

from dccbench.cost.count import profile_model
from dccbench.models import create_model
from dccbench.records.costs import ModelCost
from dccbench.records.folder import StoredRun
from dccbench.records.scaling import SCOPES, Mixer, Scaling, Scope
from dccbench.report.scaling.curves import RIVAL, fit_curve, race
from dccbench.report.scaling.words import (
    SCOPE_NAMES,
    conditions_text,
    exponent_text,
    figure_text,
    race_text,
    sizes_text,
)
from dccbench.report.stats.protocols import ProtocolRuns
from dccbench.report.tables.table import Table, text
from dccbench.spec.model import load_model
from dccbench.spec.paper import Paper, PaperRow, load_paper

Verdict = Literal["agrees", "differs", "not measured"]
CostOf = Callable[[str, int, int], ModelCost]

Z_95 = 1.96
# Halfway from N to N². Timings cannot tell N from N log N, whose exponent at these sizes is about 1.1.
DIVIDING_EXPONENT = 1.5
NOTE = (
    "The paper leaves several choices open, and the models here are one reading of it. "
    "GMACs leave out FFTs and filter products, as the papers do. "
    "A count agrees when it rounds to the printed figure."
)


@dataclass(frozen=True)
class Claim:
    claim: str
    paper: str
    measured: str
    verdict: Verdict
    note: str = ""


def _count(model: str, image_size: int, classes: int) -> ModelCost:
    return profile_model(load_model(model, image_size), image_size, classes)


def audit(runs: Sequence[StoredRun], cost_of: CostOf = _count, sweep: Scaling | None = None) -> Table:
    protocol_runs = ProtocolRuns(load_paper(), runs)
    cost_of = functools.cache(cost_of)
    claims = [
        *_count_cells(protocol_runs, cost_of),
        _pvt_with_large_tables(protocol_runs.paper),
        *_own_figures(protocol_runs.paper, cost_of),
        *_relative_costs(protocol_runs, cost_of),
        _squeeze(),
        *_complexity(sweep),
        *_reductions_alike(protocol_runs),
        *_rankings(protocol_runs),
        *_accuracy_cells(protocol_runs),
    ]
    keys = [field.name for field in fields(Claim)]
    columns = [text(key.capitalize(), key) for key in keys]
    return Table("audit", "The paper's claims", keys, [asdict(claim) for claim in claims], columns, [NOTE])


def _verdict(holds: bool) -> Verdict:
    return "agrees" if holds else "differs"


def _printed_rows(paper: Paper) -> Iterator[tuple[str, PaperRow]]:
    for table in paper.tables:
        yield from ((f"Table {table.number}, {row.method}", row) for row in table.rows if not row.added)


def _row_cost(row: PaperRow, protocol_runs: ProtocolRuns, cost_of: CostOf) -> ModelCost:
    classes = protocol_runs.paper.protocols[row.suite].data.classes
    return cost_of(row.model, protocol_runs.budgets[row.suite].image_size, classes)


def _count_claim(claim: str, printed: float, measured: float) -> Claim:
    decimals = len(str(printed).partition(".")[2])
    agrees = round(measured, decimals) == printed
    near = not agrees and abs(measured - printed) < 10**-decimals
    note = "by less than one unit of the last digit" if near else ""
    return Claim(claim, str(printed), f"{measured:.3f}", _verdict(agrees), note)


def _count_cells(protocol_runs: ProtocolRuns, cost_of: CostOf) -> Iterator[Claim]:
    for place, row in _printed_rows(protocol_runs.paper):
        cost = _row_cost(row, protocol_runs, cost_of)
        yield _count_claim(f"{place}: parameters (M)", _given(row.params_m), cost.params / 1e6)
        yield _count_claim(f"{place}: GFLOPs, as GMACs", _given(row.gflops), cost.macs_without_fft / 1e9)


def _pvt_with_large_tables(paper: Paper) -> Claim:
    model = create_model("pvt_t", img_size=32, num_classes=100, table_size=224)
    measured = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    claim = "Table 2, PVT-T with position tables built for 224 px: parameters (M)"
    return _count_claim(claim, _given(paper.row(2, "pvt_t").params_m), measured)


def _own_figures(paper: Paper, cost_of: CostOf) -> Iterator[Claim]:
    """Where the paper gives one figure twice, the two are compared with each other."""
    row = paper.row(1, "dccnet_ti")
    for source, printed in (("The abstract", paper.abstract), ("Section 4.2", paper.results_text)):
        for key, name in (("top1", "top-1"), ("top5", "top-5"), ("params_m", "parameters (M)")):
            if (value := getattr(printed, key)) is not None:
                both = f"{value}, {getattr(row, key)}"
                claim = f"{source} and Table 1 give DCCNet the same {name}"
                yield Claim(claim, both, "", _verdict(value == getattr(row, key)), "the paper against itself")
    measured = cost_of("dccnet_ti", 224, 1000).params / 1e6
    yield _count_claim(
        "The abstract, DCCNet on ImageNet: parameters (M)", _given(paper.abstract.params_m), measured
    )


def _relative_costs(protocol_runs: ProtocolRuns, cost_of: CostOf) -> Iterator[Claim]:
    paper = protocol_runs.paper
    for claim, dearer, cheaper in (
        ("Table 1: GFLOPs of GFNet-Ti minus DCCNet", paper.row(1, "gfnet_ti"), paper.row(1, "dccnet_ti")),
        ("Table 3: GFLOPs of r = 8 minus r = 16", paper.row(3, "dccnet_ti_r8"), paper.row(3, "dccnet_ti")),
    ):
        first, second = (
            _row_cost(row, protocol_runs, cost_of).macs_without_fft / 1e9 for row in (dearer, cheaper)
        )
        printed = _given(dearer.gflops) - _given(cheaper.gflops)
        same_step = math.isclose(round(first, 1) - round(second, 1), printed, abs_tol=1e-9)
        yield Claim(claim, f"{printed:.1f}", f"{first - second:.4f}", _verdict(same_step))

    def nearest_size(row: PaperRow) -> int:
        classes = paper.protocols[row.suite].data.classes
        macs = {size: cost_of(row.model, size, classes).macs_without_fft for size in (32, 224)}
        return min(macs, key=lambda size: abs(macs[size] / 1e9 - _given(row.gflops)))

    sizes = {row.method: nearest_size(row) for row in paper.tables[1].rows if not row.added}
    yield Claim(
        "Table 2 compares models at one input size",
        "not given",
        " and ".join(map(str, sorted(set(sizes.values())))) + " px",
        _verdict(len(set(sizes.values())) == 1),
        "by the size whose GMACs are nearest to the printed figure: "
        + ", ".join(f"{method} {size} px" for method, size in sizes.items()),
    )


def _squeeze() -> Claim:
    """Differentiate the definition itself, since the mixer's code already relies on this finding."""
    tokens = torch.zeros(14, 14, dtype=torch.float64)

    def squeeze(x: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(torch.fft.rfft2(x, norm="ortho").mean())

    influence = torch.func.jacrev(squeeze)(tokens).abs().amax(dim=(0, 2))
    rows = int((influence > 1e-9 * influence.max()).sum())
    return Claim(
        "Eq. 5: the squeeze summarises the whole token grid",
        "a mean",
        f"{rows} of {len(tokens)} rows",
        _verdict(rows == len(tokens)),
        "the rows of tokens that the gradient of the half spectrum's mean reaches",
    )


def _complexity(sweep: Scaling | None) -> Iterator[Claim]:
    yield _growth(sweep, "dcc_fft", "mixer")
    yield _growth(sweep, "dcc", "model")
    yield _growth_against_attention(sweep)
    for scope in SCOPES:
        yield _speed_against_attention(sweep, scope)


def _unswept(claim: str, paper: str, sweep: Scaling | None) -> Claim:
    note = "the sweep timed too few sizes" if sweep else "`dccbench scaling` measures this"
    return Claim(claim, paper, "", "not measured", note)


def _growth(sweep: Scaling | None, mixer: Mixer, scope: Scope) -> Claim:
    claim, paper = f"DCC's forward time grows as N log N, not N² ({SCOPE_NAMES[scope]})", "O(N log N)"
    if not sweep or not (fit := fit_curve(sweep, mixer, scope, "forward", "time")):
        return _unswept(claim, paper, sweep)
    measured = f"exponent {exponent_text(fit)}"
    note = (
        f"{sizes_text(fit.tokens)} tokens; back end {' and '.join(fit.backends)}; "
        f"nearest law {fit.growth.best_law}; {conditions_text(sweep)}"
    )
    if fit.growth.low <= DIVIDING_EXPONENT <= fit.growth.high:
        return Claim(claim, paper, measured, "not measured", f"the interval is too wide to tell; {note}")
    return Claim(claim, paper, measured, _verdict(fit.growth.high < DIVIDING_EXPONENT), note)


def _growth_against_attention(sweep: Scaling | None) -> Claim:
    claim, paper = "DCC's forward time grows more slowly than fused attention's", "N log N against N²"
    own, rival = (
        sweep and fit_curve(sweep, mixer, "mixer", "forward", "time") for mixer in ("dcc_fft", RIVAL)
    )
    if not (sweep and own and rival):
        return _unswept(claim, paper, sweep)
    measured = f"exponents {own.growth.exponent:.2f} and {rival.growth.exponent:.2f}"
    note = f"mixers alone, DCC by FFT: {exponent_text(own)} against {exponent_text(rival)}"
    if own.growth.high >= rival.growth.low and rival.growth.high >= own.growth.low:
        return Claim(claim, paper, measured, "not measured", f"the intervals overlap; {note}")
    return Claim(claim, paper, measured, _verdict(own.growth.high < rival.growth.low), note)


def _speed_against_attention(sweep: Scaling | None, scope: Scope) -> Claim:
    claim = f"DCC is faster than fused attention at the largest size timed ({SCOPE_NAMES[scope]})"
    paper = "lower cost"
    if not sweep or not (result := race(sweep, "dcc", scope, "forward")):
        return _unswept(claim, paper, sweep)
    measured = f"{figure_text(result.speedups[-1])} times at {result.tokens[-1]:,} tokens"
    verdict: Verdict = "not measured" if result.level[-1] else _verdict(result.speedups[-1] > 1)
    return Claim(claim, paper, measured, verdict, f"forward pass: {race_text(result)}")


def _standard_error(percent: float, images: int) -> float:
    return math.sqrt(percent * (100 - percent) / images)


def _reductions_alike(protocol_runs: ProtocolRuns) -> Iterator[Claim]:
    rows = protocol_runs.paper.tables[2].rows
    printed = [_given(row.top1) for row in rows]
    images = protocol_runs.paper.protocols[rows[0].suite].data.held_out_images
    error = _standard_error(statistics.fmean(printed), images)
    margin, paper = Z_95 * math.sqrt(2) * error, f"span {max(printed) - min(printed):.1f}"
    note = (
        f"one standard error on {images:,} images is {error:.2f}, so a span under {margin:.2f} ranks nothing"
    )
    verdict = _verdict(max(printed) - min(printed) <= margin)
    yield Claim("Table 3: the printed top-1 is alike for every r", paper, "", verdict, note)
    claim = "Table 3: top-1 is alike for every r"
    if scores := _mean_scores(protocol_runs, rows):
        span = max(scores) - min(scores)
        yield Claim(claim, paper, f"span {span:.2f}", _verdict(span <= margin), note)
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
        [row for row in paper.tables[0].rows if row.model != "dccnet_ti"],
    )
    for name, rivals in (("GFNet-Ti", [paper.row(1, "gfnet_ti")]), ("every other row", others)):
        claim = f"Table 1: DCCNet's top-1 is above {name}"
        printed = f"by {_given(ours.top1) - max(_given(row.top1) for row in rivals):.1f}"
        if not (scores := _mean_scores(protocol_runs, [ours, *rivals])):
            yield Claim(claim, printed, "", "not measured", "the paper's baselines had other recipes")
        else:
            lead = scores[0] - max(scores[1:])
            yield Claim(claim, printed, f"by {lead:.2f}", _verdict(lead > 0), "means under one budget")


def _accuracy_cells(protocol_runs: ProtocolRuns) -> Iterator[Claim]:
    for place, row in _printed_rows(protocol_runs.paper):
        group = protocol_runs.group(row.suite, row.model)
        images = protocol_runs.paper.protocols[row.suite].data.held_out_images
        for key, name in (("top1", "top-1"), ("top5", "top-5")):
            if (printed := getattr(row, key)) is None:
                continue
            scores = [getattr(result, key) for result in group.results] if group else []
            if not scores:
                yield Claim(f"{place}: {name}", str(printed), "", "not measured")
                continue
            mean = statistics.fmean(scores)
            seed_variance = statistics.variance(scores) / len(scores) if len(scores) > 1 else 0
            margin = Z_95 * math.sqrt(2 * _standard_error(printed, images) ** 2 + seed_variance)
            note = f"margin ± {margin:.2f}, seeds: {len(scores)}"
            yield Claim(
                f"{place}: {name}", str(printed), f"{mean:.2f}", _verdict(abs(mean - printed) <= margin), note
            )


def _given(printed: float | None) -> float:
    assert printed is not None, "results/paper lacks a figure that the paper prints"
    return printed
