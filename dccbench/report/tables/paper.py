"""Tables 1 to 3: what was measured, beside what the paper prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from dccbench.records.costs import ModelCost, find_cost
from dccbench.report.stats.protocols import ProtocolRuns
from dccbench.report.tables.measured import (
    CAVEAT_KEYS,
    accuracy_cells,
    cost_cells,
    measured_columns,
    model_cells,
    row_notes,
)
from dccbench.report.tables.table import Table, number, text
from dccbench.spec.model import load_model
from dccbench.spec.paper import PaperRow, PaperTable, Printed
from dccbench.spec.run import PretrainedSpec

KEYS = (
    *("method", "top1", "top5", "params", "gmacs", "seeds"),
    *("paper_top1", "paper_top5", "paper_params_m", "paper_gflops"),
    *("model", "protocol", "top1_std", "gmacs_without_fft", "failed", "unfinished", "precision", "budget"),
    *("missing", "unlike", *CAVEAT_KEYS),
)
# Table 3 is about DCCNet alone.
TABLES_OF_MODELS = (1, 2)
NOTE = (
    "Columns headed Paper are quoted. The others are measured, and empty where nothing was. "
    "Accuracy is in percent at the last step, as the mean ± standard deviation over seeds. "
    "GMACs include FFTs and attention."
)


def paper_tables(protocol_runs: ProtocolRuns, costs: Sequence[ModelCost]) -> list[Table]:
    return [_table(table, protocol_runs, costs) for table in protocol_runs.paper.tables]


def _table(table: PaperTable, protocol_runs: ProtocolRuns, costs: Sequence[ModelCost]) -> Table:
    shown = [row for row in table.rows if not row.added or protocol_runs.group(row.suite, row.model)]
    rows = [_row(row, protocol_runs, costs) for row in shown]
    if table.number in TABLES_OF_MODELS:
        rows += _own_rows(table, protocol_runs)
    # The paper prints Table 2's accuracies to two decimals and the others to one.
    decimals = max(len(str(row.top1).partition(".")[2]) for row in shown)
    columns = [
        text("Method", "method"),
        *([text("Protocol", "protocol")] if len({row.suite for row in shown}) > 1 else []),
        *measured_columns(rows),
        number("Paper top-1", "paper_top1", f".{decimals}f"),
        *([number("Paper top-5", "paper_top5", ".1f")] if any(row.top5 for row in shown) else []),
        number("Paper params (M)", "paper_params_m", ".1f"),
        number("Paper GFLOPs", "paper_gflops", "g"),
    ]
    notes = [note for note in (NOTE, table.note) if note]
    if weights := _published_weights(shown, protocol_runs):
        notes.append(f"The published weights are timm's {', '.join(weights)}, each from its own recipe.")
    notes += protocol_runs.outdated_notes((row.suite, row.model) for row in shown)
    notes += row_notes(rows)
    return Table(
        f"table{table.number}",
        f"Table {table.number} of the paper: {table.title}",
        KEYS,
        rows,
        columns,
        notes,
    )


def _own_rows(table: PaperTable, protocol_runs: ProtocolRuns) -> Iterator[dict[str, Any]]:
    for suite in dict.fromkeys(row.suite for row in table.rows):
        for group in protocol_runs.own_groups(suite):
            yield {
                "method": f"{group.title} (not in the paper)",
                "model": group.name,
                "protocol": protocol_runs.label(suite),
                **accuracy_cells(group, group.title),
                **cost_cells(group.cost, group.title),
                **{f"paper_{key}": None for key in Printed.model_fields},
            }


def _published_weights(rows: Sequence[PaperRow], protocol_runs: ProtocolRuns) -> list[str]:
    groups = filter(None, (protocol_runs.group(row.suite, row.model) for row in rows))
    starts = (run.spec.init for group in groups for run in group.finished)
    return sorted({start.name for start in starts if isinstance(start, PretrainedSpec)})


def _row(row: PaperRow, protocol_runs: ProtocolRuns, costs: Sequence[ModelCost]) -> dict[str, Any]:
    protocol, size = protocol_runs.paper.protocols[row.suite], row.image_size
    counted = find_cost(costs, load_model(row.model, size), size, protocol.data.classes)
    return {
        "method": row.method,
        "model": row.model,
        "protocol": protocol_runs.label(row.suite),
        **model_cells(protocol_runs.group(row.suite, row.model), counted, row.method),
        **{f"paper_{key}": getattr(row, key) for key in Printed.model_fields},
    }
