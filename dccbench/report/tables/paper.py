"""Tables 1 to 3, with what was measured beside what the paper prints, and the ablation at both sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dccbench.records.costs import find_cost
from dccbench.records.scores import Scores
from dccbench.report.arms import cost_cells
from dccbench.report.data import ReportData
from dccbench.report.marks import Symbol, marks_on
from dccbench.report.protocols import NANO_SUITE, SHARED_BUDGETS
from dccbench.report.rows import Row
from dccbench.report.studies import Study
from dccbench.report.tables.columns import COLUMNS, columns, row_notes
from dccbench.report.tables.table import TEXT, Column, Table
from dccbench.report.words import differing, listed, values_text
from dccbench.spec.model import ModelSpec, load_model
from dccbench.spec.paper import PaperRow, PaperTable, Printed
from dccbench.spec.presets import bundled
from dccbench.spec.run import PretrainedSpec
from dccbench.spec.suite import load_suite

# Table 3 is about DCCNet alone.
TABLES_OF_MODELS = (1, 2)
NOTE = (
    "Columns headed Paper are quoted. The others are measured, and empty where nothing was. "
    "Accuracy is in percent at the last step, as the mean ± standard deviation over seeds. "
    "GMACs include FFTs and attention. fvcore's count, which the papers give, leaves out FFTs."
)


def paper_table(number: int, data: ReportData) -> Table:
    table, protocols = data.paper.tables[number - 1], data.protocols
    printed = [row for row in table.rows if not row.added or protocols.arm(row.suite, row.model)]
    weights = protocols.weights_scores if number == 1 else {}
    rows = [_printed_row(data, row, None if row.added else weights.get(row.model)) for row in printed]
    if number in TABLES_OF_MODELS:
        rows += _further_rows(data, table)
    stored = columns(
        "method top1 top5 params gmacs seeds paper_top1 paper_top5 paper_params_m paper_gflops model",
        "protocol top1_std gmacs_without_fft failed unfinished precision budget missing unlike",
        "regularisation macs_note fvcore_gmacs",
        "weights_top1 weights_top5" * (number == 1),
        "published?",
    )
    # The paper prints Table 2's accuracies to two decimals and the others to one.
    decimals = max(len(str(row.top1).partition(".")[2]) for row in printed)
    shown = columns(
        "method",
        "protocol" * (len({row["protocol"] for row in rows}) > 1),
        "top1 top5 seeds weights_top1? weights_top5? params gmacs fvcore_gmacs",
        replace(COLUMNS["paper_top1"], form=f".{decimals}f"),
        "paper_top5? paper_params_m paper_gflops",
    )
    notes = [NOTE, table.note, *_weights_notes(rows, list(weights.values()))]
    if any(row.get("gmacs") and not row["fvcore_gmacs"] for row in rows):
        notes.append("Where fvcore's count is missing, dccbench profile adds it, given the size and --out.")
    notes += data.study_notes(row for row in rows if row.get("is_apart"))
    notes += [*protocols.notes((row.suite, row.model) for row in printed), *row_notes(rows)]
    title = f"Table {number} of the paper: {table.title}"
    return Table(f"table{number}", title, rows, stored, shown, list(filter(None, notes)))


def ablation(data: ReportData) -> Table:
    """Return the ablation's arms at both sizes, each under its bundled suite's whole budget."""
    protocols, classes = data.protocols, data.paper.protocols["cifar100"].data.classes
    by_model: dict[str, Row] = {}
    for suite in (NANO_SUITE, "ablation", "cifar100"):
        protocol = SHARED_BUDGETS.get(suite, suite)
        size = protocols.budget(protocol).image_size
        for name in load_suite(suite).models:
            model = load_model(name, size)
            cells = _model_cells(data, protocols.arm(protocol, name), model, size, classes)
            by_model.setdefault(name, cells | {"suite": suite, "method": model.label, "protocol": protocol})
    rows = list(by_model.values()) if any(row.get("seeds") for row in by_model.values()) else []
    stored = columns(
        "suite method model top1 top1_std top5 seeds params gmacs gmacs_without_fft failed unfinished",
        "missing precision budget unlike published?",
    )
    shown = columns(
        Column("suite", TEXT, "Suite"), Column("method", TEXT, "Model"), "top1 top5 seeds params gmacs"
    )
    nano, full = (protocols.budget(protocol).epochs for protocol in (NANO_SUITE, "cifar100"))
    note = (
        f"These runs are untuned, and tuned ones are in the ranking. Nano models train for {nano:g} epochs "
        f"and the others for {full:g}, so the two sets are not comparable. Accuracy is in percent at the "
        "last step, as the mean ± standard deviation over seeds, and empty where it was not measured."
    )
    notes = [note, *protocols.notes((row["protocol"], row["model"]) for row in rows), *row_notes(rows)]
    return Table("ablation", "The ablation: CIFAR-100 from scratch", rows, stored, shown, notes)


def _model_cells(data: ReportData, arm: Row | None, model: ModelSpec, size: int, classes: int) -> Row:
    """Return an arm's cells. A bundled model's counts need no run, but a run may be older than its file."""
    counted = find_cost(data.costs, arm["spec"].model if arm else model, size, classes)
    fvcore = {"fvcore_gmacs": counted and counted.fvcore_macs and counted.fvcore_macs / 1e9}
    if arm and not (counted and arm["is_bundled"]):
        return arm | fvcore
    count_marks = marks_on(model.label, {Symbol.COUNT: counted.macs_note if counted else ""})
    absent = {"model": model.name, "published": False}
    return (arm or absent) | cost_cells(counted) | fvcore | {"count_marks": count_marks}


def _arm_cells(data: ReportData, arm: Row) -> Row:
    spec = arm["spec"]
    cells = _model_cells(data, arm, spec.model, spec.budget.image_size, len(spec.data.classes))
    return cells | {"method": f"{arm['full_title']} (not in the paper)", "match_gap": None}


def _quoted(row: PaperRow) -> Row:
    return {f"paper_{key}": getattr(row, key) for key in Printed.model_fields}


def _printed_row(data: ReportData, row: PaperRow, weights: Scores | None) -> Row:
    size, classes = row.image_size, data.paper.protocols[row.suite].data.classes
    arm = data.protocols.arm(row.suite, row.model)
    return _model_cells(data, arm, load_model(row.model, size), size, classes) | {
        **{"method": row.method, "model": row.model, "protocol": data.protocols.label(row.suite)},
        **{"weights_top1": weights and weights.top1, "weights_top5": weights and weights.top5},
        **_quoted(row),
    }


def _further_rows(data: ReportData, table: PaperTable) -> Iterator[Row]:
    """Return the user's models under the table's protocols, and the studies under other budgets."""
    for suite in dict.fromkeys(row.suite for row in table.rows):
        for arm in data.protocols.custom_arms(suite):
            yield _arm_cells(data, arm) | {"protocol": data.protocols.label(suite)}
    from_scratch = {
        r.model: r for r in table.rows if not (r.added or data.paper.protocols[r.suite].pretraining)
    }
    for arm in data.protocols.under_other_budgets(table):
        study = data.studies[arm["key"]]
        scale = [study.sizes, "from scratch", study.length, study.precision]
        budget = listed([*scale, study.terms, study.rate, _changed_keys(study, table)])
        printed = from_scratch.get(arm["name"]) if arm["is_bundled"] else None
        cells = _arm_cells(data, arm) | (_quoted(printed) if printed else {})
        method = f"{arm['full_title']}, under another budget"
        yield cells | {"method": method, "is_apart": True, "protocol": f"{study.suites}: {budget}"}


def _changed_keys(study: Study, table: PaperTable) -> str:
    """Return what else sets its budget apart from its bundled suite's, or failing that from the table's."""
    suite = study.suites if study.suites in bundled("suite") else table.rows[0].suite
    budgets = (study.rule.budget, load_suite(suite).budget)
    own, _ = differing([budget.model_dump(mode="json") for budget in budgets])
    told = {"image_size", "epochs", "steps", "precision", "lr", *study.rule.varied_keys}
    changes = (values_text({key: value}) for key, value in own.items() if key not in told)
    return listed(change for change in changes if change not in study.differing.split(", "))


def _weights_notes(rows: Sequence[Row], scored: Sequence[Scores]) -> Iterator[str]:
    starts = (run.spec.init for row in rows for run in row.get("finished_runs", ()))
    if names := sorted({start.name for start in starts if isinstance(start, PretrainedSpec)}):
        yield f"The published weights are timm's {', '.join(names)}, each from its own recipe."
    if titles := sorted(scores.weights.title for scores in scored if scores.weights):
        yield f"Outside weights were scored here, and not trained here: {', '.join(titles)}."
