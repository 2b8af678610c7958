"""The tables of what `eval` and `spectrum` have measured."""

from collections.abc import Iterator, Sequence

from dccbench.records.scores import Scores
from dccbench.records.spectrum import Spectrum
from dccbench.report.data import ReportData, on_further_sets, on_held_out
from dccbench.report.frames import METRICS, name_test_sets
from dccbench.report.inference import sampling_margin
from dccbench.report.rows import Row, grouped
from dccbench.report.tables.columns import OTHER_METRICS, columns, row_notes
from dccbench.report.tables.table import COUNT, NUMBER, TEXT, Column, Format, Table
from dccbench.report.words import counted, values_text


def test_sets(data: ReportData) -> Table:
    """Return each arm's mean on each further test set, and then the scores of weights from elsewhere."""
    rows = [
        _of_arm(row) for row in on_further_sets(data.means) if row["finished_runs"] and not row["is_borrowed"]
    ]
    in_table_1 = data.protocols.weights_scores.values()
    outside = [scores for scores in data.outside_scores if not any(scores is each for each in in_table_1)]
    names = name_test_sets([*(each["evaluation"] for row in rows for each in row["scores"]), *outside])
    rows = [row | {"test_set": names[row["fingerprint"]]} for row in (*rows, *map(_of_weights, outside))]
    stored = columns(
        f"test_set suite model seeds top1 top1_std low high test_set_margin {OTHER_METRICS} held_out_top1",
        "evaluated unscored precision budget fingerprint unlike label study values",
        "eval_size? weights? published?",
    )
    shown = columns(
        "test_set eval_size?",
        "tag" * (len({row.get("tag") for row in rows}) > 1),
        f"title top1 low? test_set_margin? {OTHER_METRICS} held_out_top1? seeds evaluated",
    )
    note = (
        "Accuracy is in percent, as the mean ± standard deviation, with a 95% t interval over seeds. "
        "Test set is the 95% margin from the choice of images. "
        "Held-out is the same seeds' top-1 on their own held-out split."
    )
    notes = [note, *data.study_notes(rows), *_scoring_notes(rows), *row_notes(rows)]
    return Table("test_sets", "Accuracy on further test sets", rows, stored, shown, notes)


def _of_arm(row: Row) -> Row:
    return row | {
        "title": row["full_title"],
        "values": values_text(row["trained_point"]),
        "unscored": row["finished"] - row["seeds"],
        "evaluations": [each["evaluation"] for each in row["scores"]],
        # They say nothing of this test set, or of a table without counts.
        **dict.fromkeys(("failed", "unfinished", "missing", "match_gap")),
        "count_marks": (),
    }


def _of_weights(scores: Scores) -> Row:
    assert scores.weights, "only a run's own scores name no weights"
    model, correct = scores.weights.model, scores.correct
    return {
        **scores.model_dump(include={*METRICS, "evaluated", "fingerprint", "precision"}),
        **{"model": model.name, "label": model.label, "title": f"{model.label} ({scores.weights.name})"},
        **{"weights": scores.weights.name, "eval_size": scores.image_size, "evaluations": [scores]},
        **{"seeds": 1, "unscored": 0, "top1_std": None, "published": False, "marks": ()},
        "test_set_margin": correct and sampling_margin(100.0 * correct.flags()),
    }


def _scoring_notes(rows: Sequence[Row]) -> Iterator[str]:
    for name, own in grouped(rows, "test_set").items():
        evaluations = [scores for row in own for scores in row["evaluations"]]
        if orders := " and ".join(sorted({scores.class_order for scores in evaluations} - {"names"})):
            yield f"Scores on {name} rest on the class order {orders}, not on matching names."
        if parts := evaluations[0].parts:
            yield f"A score on {name} is the mean over its {counted(len(parts), 'set')}."


def gates(data: ReportData) -> Table:
    of_run = {
        run.spec.name: {
            "key": arm["key"],
            "tag": arm["tag"],
            "title": f"{arm['full_title']}, seed {run.spec.seed}",
        }
        for arm in reversed(on_held_out(data.means))
        for run in arm["finished_runs"]
    }
    rows = [row | of_run.get(row["run"], {}) for each in data.spectra.values() for row in gate_rows(each)]
    return gates_of(rows, data.study_notes(rows))


def gate_rows(spectrum: Spectrum) -> Iterator[Row]:
    """Return one row, or none for a model with no gate."""
    if measured := spectrum.gates:
        variations = [layer.variation for layer in measured.layers]
        yield measured.model_dump(include={"images", "top1", "top1_frozen"}) | {
            **{"run": spectrum.run, "title": spectrum.model},
            **{"least_variation": min(variations), "most_variation": max(variations)},
        }


def gates_of(rows: Sequence[Row], study_notes: Sequence[str] = ()) -> Table:
    def span(row: Row, number: Format) -> str:
        return f"{number(row['least_variation'])} to {number(row['most_variation'])}"

    own = [
        Column("images", COUNT, "Images", ","),
        Column("least_variation", NUMBER, "Variation", show=span),
        Column("most_variation", NUMBER),
        Column("top1", NUMBER, "Top-1"),
        Column("top1_frozen", NUMBER, "Frozen"),
    ]
    shown = columns("tag?", Column("title", TEXT, "Run"), *(column for column in own if column.heading))
    note = (
        "Variation is a layer's gate's standard deviation over images, divided by its root mean square: 0 "
        "for a fixed gate, 1 for one with no fixed part. Frozen is the top-1 with each gate at its mean."
    )
    title = "How much the gate varies from image to image"
    return Table("gates", title, rows, columns("run", *own), shown, [note, *study_notes])
