"""Gather the records in one or more output folders, and make every table from them."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from dccbench.records.costs import read_costs
from dccbench.records.scaling import Scaling, fullest_sweep
from dccbench.records.spectrum import Spectrum
from dccbench.report.scaling.findings import scaling_tables
from dccbench.report.stats.further import find_further_sets
from dccbench.report.stats.marks import Mark, Symbol, mark_notes
from dccbench.report.stats.protocols import ProtocolRuns
from dccbench.report.stats.sources import Sources, read_sources
from dccbench.report.stats.studies import find_studies, without_repeats
from dccbench.report.tables.ablation import ablation_table
from dccbench.report.tables.best import with_best
from dccbench.report.tables.comparisons import comparisons_table, further_comparisons_table
from dccbench.report.tables.further import further_table
from dccbench.report.tables.gates import gate_table
from dccbench.report.tables.paper import paper_tables
from dccbench.report.tables.ranking import ranking_table
from dccbench.report.tables.search import search_table
from dccbench.report.tables.summary import summary_table
from dccbench.report.tables.table import Table
from dccbench.spec.paper import load_paper

TABLES = "tables"

log = logging.getLogger(__name__)


class Means:
    """The means and comparisons of some runs. `against` names baselines in place of the studies' own.

    `by_label` words them for a reader of the page or a paper: labels for names, and letters for hashes.
    """

    def __init__(self, sources: Sources, against: Sequence[str] = (), *, by_label: bool = False) -> None:
        self.sources, self.runs, self.against, self.by_label = sources, sources.runs, against, by_label
        self.every_study = find_studies(sources, against, by_label=by_label)
        self.studies = without_repeats(self.every_study)
        self.summary = summary_table(sources, self.every_study)
        self.search = search_table(self.studies)
        self.ranking = ranking_table(self.studies)
        self.comparisons = comparisons_table(self.studies)
        self.further_sets = find_further_sets(sources, self.studies)
        self.further = further_table(self.further_sets)
        self.further_comparisons = further_comparisons_table(self.further_sets)


class Evidence(Means):
    """All that some output folders hold."""

    def __init__(
        self, folders: Sequence[Path], against: Sequence[str] = (), *, by_label: bool = False
    ) -> None:
        super().__init__(read_sources(folders), against, by_label=by_label)
        self.folders = folders
        self.costs = read_costs(folders)
        finals = (run for run in self.runs if not run.spec.is_trial)
        self.spectra = {run.folder: found for run in finals if (found := Spectrum.read(run.folder))}
        self.sweeps = [sweep for folder in dict.fromkeys(folders) if (sweep := Scaling.read(folder))]
        self.sweep = fullest_sweep(folders)
        self._warn_of_unlike_runs()

    def _warn_of_unlike_runs(self) -> None:
        """Each difference is told once, with the first kind of figure that it touches."""
        marks: list[Mark] = []
        for table in (self.summary, self.comparisons, self.further, self.further_comparisons):
            told = {mark.detail for mark in marks}
            own = (mark for row in table.rows for mark in row["marks"] if mark.symbol == Symbol.UNLIKE)
            marks += [mark for mark in own if mark.detail not in told]
        for note in mark_notes(marks):
            log.warning("%s", note)

    @cached_property
    def protocol_runs(self) -> ProtocolRuns:
        return ProtocolRuns(load_paper(), self.sources)

    @cached_property
    def tables(self) -> dict[str, Table]:
        return self._tables(self)

    def write_tables(self, out: Path) -> None:
        labelled = self._tables(Means(self.sources, self.against, by_label=True))
        for name, table in self.tables.items():
            table.write(out / TABLES, labelled[name])

    @cached_property
    def _worded_alike(self) -> list[Table]:
        return [
            *paper_tables(self.protocol_runs, self.costs),
            ablation_table(self.protocol_runs, self.costs),
            # Sweeps do not merge, since each belongs to one machine.
            *(scaling_tables(self.sweep) if self.sweep else ()),
        ]

    def _tables(self, means: Means) -> dict[str, Table]:
        tables = (
            means.summary,
            means.search,
            means.ranking,
            means.comparisons,
            means.further,
            means.further_comparisons,
            gate_table(list(self.spectra.values()), means.studies),
            *self._worded_alike,
        )
        return {t.name: with_best(t, means.every_study) if means.by_label else t for t in tables}


def write_tables(folders: Sequence[Path], out: Path, against: Sequence[str] = ()) -> Evidence:
    """Write under `out`/tables."""
    evidence = Evidence(folders, against)
    evidence.write_tables(out)
    return evidence
