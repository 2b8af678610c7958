"""Whether trained gates are dynamic in practice."""

from collections.abc import Sequence

from dccbench.records.spectrum import Spectrum
from dccbench.report.stats.studies import Study
from dccbench.report.tables.table import Column, Table, number, text

KEYS = ("run", "images", "least_variation", "most_variation", "top1", "top1_frozen")
NOTE = (
    "Variation is a layer's gate's standard deviation over images, divided by its root mean square: "
    "0 for a fixed gate, 1 for one with no fixed part. Frozen is the top-1 with every gate fixed at its mean."
)


def gate_table(spectra: Sequence[Spectrum], studies: Sequence[Study] = ()) -> Table:
    labelled = {
        run.spec.name: (study, f"{group.title}, seed {run.spec.seed}")
        for study in reversed(studies)
        if study.by_label
        for group in study.groups
        for run in group.finished
    }
    titles = {name: own + f" ({study.tag})" * bool(study.tag) for name, (study, own) in labelled.items()}
    rows = [
        {
            "run": spectrum.run,
            "title": titles.get(spectrum.run, spectrum.run),
            "least_variation": min(layer.variation for layer in gates.layers),
            "most_variation": max(layer.variation for layer in gates.layers),
            **gates.model_dump(include={"images", "top1", "top1_frozen"}),
        }
        for spectrum in spectra
        if (gates := spectrum.gates)
    ]
    columns = [
        text("Run", "title"),
        number("Images", "images", ","),
        Column("Variation", lambda row: f"{row['least_variation']:.2f} to {row['most_variation']:.2f}"),
        number("Top-1", "top1", ".2f"),
        number("Frozen", "top1_frozen", ".2f"),
    ]
    notes = [NOTE, *dict.fromkeys(labelled[row["run"]][0].note for row in rows if row["run"] in labelled)]
    return Table("gates", "How much the gate varies from image to image", KEYS, rows, columns, notes)
