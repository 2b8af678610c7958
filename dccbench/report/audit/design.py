"""Claims that need no training: parameters, MACs, and what the squeeze sees."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dccbench.records.costs import ModelCost, find_cost
from dccbench.records.probes import Probes
from dccbench.report.arms import cost_cells
from dccbench.report.audit.claim import Claim, given, verdict_of
from dccbench.report.rows import Row
from dccbench.spec.model import load_model
from dccbench.spec.paper import TABLE_2_SIZES, Paper, PaperRow

UNCOUNTED = "no stored count fits this model's file. `dccbench audit` counts it"


def design_claims(paper: Paper, costs: Sequence[ModelCost], probes: Probes) -> Iterator[Claim]:
    yield _one_input_size(paper, costs)
    for place, row in paper.printed_rows():
        counts = _counts(paper, costs, row)
        yield _count_claim(f"{place}: parameters (M)", given(row.params_m), counts["params_m"])
        claim = _count_claim(
            f"{place}: GFLOPs, as GMACs without FFTs", given(row.gflops), counts["gmacs_without_fft"]
        )
        if counts["gmacs"] != counts["gmacs_without_fft"]:
            notes = [claim.note, f"with FFTs, as in the tables, {counts['gmacs']:.3f} GMACs"]
            claim = replace(claim, note="; ".join(filter(None, notes)))
        yield claim
    yield _count_claim(
        "Table 2, PVT-T with positional embeddings built for 224 px: parameters (M)",
        given(paper.row(2, "pvt_t").params_m),
        probes.pvt_params_with_224_px_embeddings / 1e6,
    )
    yield from _own_figures(paper, costs)
    yield from _relative_costs(paper, costs)
    yield _squeeze(probes)


def _squeeze(probes: Probes) -> Claim:
    seen, name = probes.rows_in_squeeze, "Eq. 5: the squeeze summarises the whole token grid"
    note = "the rows of tokens that the gradient of the half spectrum's mean reaches"
    claim = Claim(name, "a mean", f"{seen} of {probes.rows} rows", verdict_of(seen == probes.rows), note)
    finding = f"As Eq. 5 is read here, the gate reads only {seen} of the {probes.rows} rows of tokens."
    return claim if seen == probes.rows else replace(claim, weight="major", finding=finding)


def _counts(paper: Paper, costs: Sequence[ModelCost], row: PaperRow, size: int | None = None) -> Row:
    """Return the cells that the tables have, each None where no stored count fits."""
    size = size or row.image_size
    cost = find_cost(costs, load_model(row.model, size), size, paper.protocols[row.suite].data.classes)
    return cost_cells(cost) | {"params_m": cost and cost.params / 1e6}


def _count_claim(claim: str, printed: float, measured: float | None) -> Claim:
    if measured is None:
        return Claim(claim, str(printed), "", "not measured", UNCOUNTED)
    decimals = len(str(printed).partition(".")[2])
    agrees = round(measured, decimals) == printed
    near = not agrees and abs(measured - printed) < 10**-decimals
    note = "by less than one unit of the last digit" if near else ""
    return Claim(claim, str(printed), f"{measured:.3f}", verdict_of(agrees), note, "rounding" if near else "")


def _own_figures(paper: Paper, costs: Sequence[ModelCost]) -> Iterator[Claim]:
    """Where the paper gives one figure twice, the two are compared with each other."""
    row = paper.row(1, "dccnet_ti")
    for source, printed in (("The abstract", paper.abstract), ("Section 4.2", paper.results_text)):
        for key, name in (("top1", "top-1"), ("top5", "top-5"), ("params_m", "parameters (M)")):
            if (value := getattr(printed, key)) is not None:
                both = f"{value}, {getattr(row, key)}"
                claim = f"{source} and Table 1 give DCCNet the same {name}"
                yield Claim(
                    claim, both, "", verdict_of(value == getattr(row, key)), "the paper against itself"
                )
    measured = _counts(paper, costs, row)["params_m"]
    yield _count_claim(
        "The abstract, DCCNet on ImageNet: parameters (M)", given(paper.abstract.params_m), measured
    )


def _relative_costs(paper: Paper, costs: Sequence[ModelCost]) -> Iterator[Claim]:
    for claim, dearer, cheaper in (
        ("Table 1: GFLOPs of GFNet-Ti minus DCCNet", paper.row(1, "gfnet_ti"), paper.row(1, "dccnet_ti")),
        ("Table 3: GFLOPs of r = 8 minus r = 16", paper.row(3, "dccnet_ti_r8"), paper.row(3, "dccnet_ti")),
    ):
        first, second = (_counts(paper, costs, row)["gmacs_without_fft"] for row in (dearer, cheaper))
        printed = given(dearer.gflops) - given(cheaper.gflops)
        if first is None or second is None:
            yield Claim(claim, f"{printed:.1f}", "", "not measured", UNCOUNTED)
            continue
        note = "as GMACs without FFTs"
        same_step = math.isclose(round(first, 1) - round(second, 1), printed, abs_tol=1e-9)
        yield Claim(claim, f"{printed:.1f}", f"{first - second:.4f}", verdict_of(same_step), note)


def _one_input_size(paper: Paper, costs: Sequence[ModelCost]) -> Claim:
    claim, sizes = "Table 2 compares models at one input size", {}
    for row in (row for row in paper.tables[1].rows if not row.added):
        misses = []
        for size in TABLE_2_SIZES:
            if (gmacs := _counts(paper, costs, row, size)["gmacs_without_fft"]) is None:
                return Claim(claim, "not given", "", "not measured", UNCOUNTED)
            misses.append((abs(gmacs - given(row.gflops)), size))
        sizes[row.method] = min(misses)[1]
    used = " and ".join(map(str, sorted(set(sizes.values())))) + " px"
    note = "by the size whose count is nearest to the printed GFLOPs: " + ", ".join(
        f"{method} {size} px" for method, size in sizes.items()
    )
    if len(set(sizes.values())) == 1:
        return Claim(claim, "not given", used, "agrees", note)
    own = sizes.pop(paper.row(2, "dccnet_ti").method)
    others = " or ".join(map(str, sorted(set(sizes.values()))))
    finding = (
        f"By its figures, Table 2 sets DCCNet, fine-tuned at {own} px, "
        f"against baselines trained from scratch at {others} px."
    )
    return Claim(claim, "not given", used, "differs", note, "major", finding, is_about_table_2=True)
