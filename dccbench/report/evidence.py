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
    """The means and comparisons of some runs. `against` names baselines in place of the studies' own."""

    def __init__(self, sources: Sources, against: Sequence[str] = ()) -> None:
        self.sources, self.runs = sources, sources.runs
        every = find_studies(sources, against)
        self.studies = without_repeats(every)
        self.summary = summary_table(sources, every)
        self.search = search_table(self.studies)
        self.ranking = ranking_table(self.studies)
        self.comparisons = comparisons_table(self.studies)
        self.further_sets = find_further_sets(self.studies)
        self.further = further_table(self.further_sets)
        self.further_comparisons = further_comparisons_table(self.further_sets)


class Evidence(Means):
    """All that some output folders hold."""

    def __init__(self, folders: Sequence[Path], against: Sequence[str] = ()) -> None:
        super().__init__(read_sources(folders), against)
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
        tables = (
            self.summary,
            *paper_tables(self.protocol_runs, self.costs),
            ablation_table(self.protocol_runs, self.costs),
            self.search,
            self.ranking,
            self.comparisons,
            self.further,
            self.further_comparisons,
            gate_table(list(self.spectra.values())),
            # Sweeps do not merge, since each belongs to one machine.
            *(scaling_tables(self.sweep) if self.sweep else ()),
        )
        return {table.name: table for table in tables}

    def write_tables(self, out: Path) -> None:
        for table in self.tables.values():
            table.write(out / TABLES)


def write_tables(folders: Sequence[Path], out: Path, against: Sequence[str] = ()) -> Evidence:
    """Write under `out`/tables."""
    evidence = Evidence(folders, against)
    evidence.write_tables(out)
    return evidence
