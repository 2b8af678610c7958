"""The paper's checkable claims, each with a computed verdict. docs/audit.md gives the rules."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Literal

import torch

from dccbench.measure.cost import profile_model
from dccbench.records.costs import ModelCost
from dccbench.records.folder import StoredRun
from dccbench.report.protocols import Eligible
from dccbench.report.table import Table, text
from dccbench.spec.model import load_model
from dccbench.spec.paper import Paper, PaperRow, load_paper

Verdict = Literal["agrees", "differs", "not measured"]
CostOf = Callable[[str, int, int], ModelCost]

Z_95 = 1.96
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


def audit(runs: Sequence[StoredRun], cost_of: CostOf = _count) -> Table:
    eligible = Eligible(load_paper(), runs)
    cost_of = functools.cache(cost_of)
    claims = [
        *_count_cells(eligible, cost_of),
        *_own_figures(eligible.paper, cost_of),
        *_relative_costs(eligible, cost_of),
        _squeeze(),
        _reductions_alike(eligible.paper),
        *_rankings(eligible),
        *_accuracy_cells(eligible),
    ]
    keys = [field.name for field in fields(Claim)]
    columns = [text(key.capitalize(), key) for key in keys]
    return Table("audit", "The paper's claims", keys, [asdict(claim) for claim in claims], columns, [NOTE])


def _verdict(holds: bool) -> Verdict:
    return "agrees" if holds else "differs"


def _printed_rows(paper: Paper) -> Iterator[tuple[str, PaperRow]]:
    for table in paper.tables:
        yield from ((f"Table {table.number}, {row.method}", row) for row in table.rows if not row.added)


def _row_cost(row: PaperRow, eligible: Eligible, cost_of: CostOf) -> ModelCost:
    classes = eligible.paper.protocols[row.suite].data.classes
    return cost_of(row.model, eligible.budgets[row.suite].image_size, classes)


def _count_claim(claim: str, printed: float, measured: float) -> Claim:
    decimals = len(str(printed).partition(".")[2])
    agrees = round(measured, decimals) == printed
    near = not agrees and abs(measured - printed) < 10**-decimals
    note = "by less than one unit of the last digit" if near else ""
    return Claim(claim, str(printed), f"{measured:.3f}", _verdict(agrees), note)


def _count_cells(eligible: Eligible, cost_of: CostOf) -> Iterator[Claim]:
    for place, row in _printed_rows(eligible.paper):
        cost = _row_cost(row, eligible, cost_of)
        yield _count_claim(f"{place}: parameters (M)", _given(row.params_m), cost.params / 1e6)
        yield _count_claim(f"{place}: GFLOPs, as GMACs", _given(row.gflops), cost.macs_without_fft / 1e9)


def _own_figures(paper: Paper, cost_of: CostOf) -> Iterator[Claim]:
    """Where the paper gives one figure twice, the two are compared with each other."""
    row = paper.row(1, "dccnet_ti")
    for source, printed in (("The abstract", paper.abstract), ("Section 4.2", paper.results_text)):
        for key, name in (("top1", "top-1"), ("top5", "top-5"), ("params_m", "parameters (M)")):
            if (value := getattr(printed, key)) is not None:
                both = f"{value} and {getattr(row, key)}"
                claim = f"{source} and Table 1 give DCCNet the same {name}"
                yield Claim(claim, both, "", _verdict(value == getattr(row, key)), "the paper against itself")
    measured = cost_of("dccnet_ti", 224, 1000).params / 1e6
    yield _count_claim(
        "The abstract, DCCNet on ImageNet: parameters (M)", _given(paper.abstract.params_m), measured
    )


def _relative_costs(eligible: Eligible, cost_of: CostOf) -> Iterator[Claim]:
    paper = eligible.paper
    for claim, dearer, cheaper in (
        ("Table 1: GFLOPs of GFNet-Ti minus DCCNet", paper.row(1, "gfnet_ti"), paper.row(1, "dccnet_ti")),
        ("Table 3: GFLOPs of r = 8 minus r = 16", paper.row(3, "dccnet_ti_r8"), paper.row(3, "dccnet_ti")),
    ):
        first, second = (
            _row_cost(row, eligible, cost_of).macs_without_fft / 1e9 for row in (dearer, cheaper)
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
        "sizes not given",
        ", ".join(f"{method} {size} px" for method, size in sizes.items()),
        _verdict(len(set(sizes.values())) == 1),
        "the size whose GMACs are nearest to the printed figure",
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
        "a mean over the spectrum",
        f"{rows} of {len(tokens)} rows of tokens has any effect",
        _verdict(rows == len(tokens)),
        "from the gradient of the half spectrum's mean",
    )


def _standard_error(percent: float, images: int) -> float:
    return math.sqrt(percent * (100 - percent) / images)


def _reductions_alike(paper: Paper) -> Claim:
    rows = paper.tables[2].rows
    scores = [_given(row.top1) for row in rows]
    images = paper.protocols[rows[0].suite].data.held_out_images
    span, error = max(scores) - min(scores), _standard_error(statistics.fmean(scores), images)
    return Claim(
        "Table 3: top-1 is alike for every r",
        f"spans {span:.1f} points",
        "",
        _verdict(span <= Z_95 * math.sqrt(2) * error),
        f"one standard error on {images:,} images is {error:.2f}, so the printed scores do not rank r",
    )


def _rankings(eligible: Eligible) -> Iterator[Claim]:
    paper = eligible.paper
    ours, others = (
        paper.row(1, "dccnet_ti"),
        [row for row in paper.tables[0].rows if row.model != "dccnet_ti"],
    )
    for name, rivals in (("GFNet-Ti", [paper.row(1, "gfnet_ti")]), ("every other row", others)):
        claim = f"Table 1: DCCNet's top-1 is above {name}"
        printed = f"by {_given(ours.top1) - max(_given(row.top1) for row in rivals):.1f}"
        groups = [eligible.group(row.suite, row.model) for row in (ours, *rivals)]
        scores = [group.top1 for group in groups if group and group.top1 is not None]
        if len(scores) < len(groups):
            yield Claim(claim, printed, "", "not measured", "the paper's baselines had other recipes")
        else:
            lead = scores[0] - max(scores[1:])
            yield Claim(claim, printed, f"by {lead:.2f}", _verdict(lead > 0), "means under one budget")


def _accuracy_cells(eligible: Eligible) -> Iterator[Claim]:
    for place, row in _printed_rows(eligible.paper):
        group = eligible.group(row.suite, row.model)
        images = eligible.paper.protocols[row.suite].data.held_out_images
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
