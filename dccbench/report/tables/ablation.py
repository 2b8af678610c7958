"""The ablation's arms at both sizes, each under its bundled suite's whole budget."""

from collections.abc import Sequence
from typing import Any

from dccbench.records.costs import ModelCost, find_cost
from dccbench.report.stats.protocols import NANO_SUITE, SHARED_BUDGETS, ProtocolRuns
from dccbench.report.tables.measured import measured_columns, model_cells, row_notes
from dccbench.report.tables.table import Table, text
from dccbench.spec.model import load_model
from dccbench.spec.suite import load_suite

KEYS = (
    *("suite", "method", "model", "top1", "top1_std", "top5", "seeds", "params", "gmacs"),
    *("gmacs_without_fft", "failed", "unfinished", "missing", "precision", "budget", "unlike"),
)
_SUITES = (NANO_SUITE, "ablation", "cifar100")


def ablation_table(protocol_runs: ProtocolRuns, costs: Sequence[ModelCost]) -> Table:
    rows: dict[str, dict[str, Any]] = {}
    classes = protocol_runs.paper.protocols["cifar100"].data.classes
    protocols = {suite: SHARED_BUDGETS.get(suite, suite) for suite in _SUITES}
    for suite, protocol in protocols.items():
        size = protocol_runs.budgets[protocol].image_size
        for name in load_suite(suite).models:
            model = load_model(name, size)
            counted = find_cost(costs, model, size, classes)
            cells = model_cells(protocol_runs.group(protocol, name), counted, model.label)
            rows.setdefault(name, {"suite": suite, "method": model.label, "model": name, **cells})
    nano, full = (protocol_runs.budgets[protocol].epochs for protocol in (NANO_SUITE, "cifar100"))
    note = (
        f"These runs are untuned, and tuned ones are in the ranking. Nano models train for {nano:g} epochs "
        f"and the others for {full:g}, so the two sets are not comparable. Accuracy is in percent at the "
        "last step, as the mean ± standard deviation over seeds, and empty where it was not measured."
    )
    outdated = protocol_runs.outdated_notes((protocols[row["suite"]], name) for name, row in rows.items())
    notes = [note, *outdated, *row_notes(list(rows.values()))]
    columns = [text("Suite", "suite"), text("Model", "method"), *measured_columns(list(rows.values()))]
    return Table(
        "ablation", "The ablation: CIFAR-100 from scratch", KEYS, list(rows.values()), columns, notes
    )
