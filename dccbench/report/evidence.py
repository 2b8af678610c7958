"""Gather the records in one or more output folders, and make every table from them."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from dccbench.records.costs import read_costs
from dccbench.records.folder import StoredRun
from dccbench.records.scaling import Scaling, fullest_sweep
from dccbench.records.spectrum import Spectrum
from dccbench.report.scaling.findings import scaling_tables
from dccbench.report.stats.further import find_further_sets
from dccbench.report.stats.groups import merge_folders
from dccbench.report.stats.protocols import ProtocolRuns
from dccbench.report.stats.studies import find_studies
from dccbench.report.stats.unlike import unlike_notes
from dccbench.report.tables.ablation import ablation_table
from dccbench.report.tables.comparisons import comparisons_table, further_comparisons_table
from dccbench.report.tables.further import further_table
from dccbench.report.tables.gates import gate_table
from dccbench.report.tables.paper import paper_tables
from dccbench.report.tables.summary import summary_table
from dccbench.report.tables.table import Table
from dccbench.spec.paper import load_paper

TABLES = "tables"

log = logging.getLogger(__name__)


class Means:
    """The means and comparisons of some runs."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self.runs = runs
        self.studies = find_studies(self.runs)
        self.summary = summary_table(self.runs)
        self.comparisons = comparisons_table(self.studies)
        self.further_sets = find_further_sets(self.studies)
        self.further = further_table(self.further_sets)
        self.further_comparisons = further_comparisons_table(self.further_sets)


class Evidence(Means):
    """All that some output folders hold."""

    def __init__(self, folders: Sequence[Path]) -> None:
        super().__init__(merge_folders(folders))
        self.folders = folders
        self.costs = read_costs(folders)
        self.spectra = {run.folder: found for run in self.runs if (found := Spectrum.read(run.folder))}
        self.sweeps = [sweep for folder in dict.fromkeys(folders) if (sweep := Scaling.read(folder))]
        self.sweep = fullest_sweep(folders)
        self._warn_of_unlike_runs()

    def _warn_of_unlike_runs(self) -> None:
        """Each difference is told once, with the first kind of figure that it touches."""
        marks = [(name, group.unlike) for study in self.studies for name, group in study.groups.items()]
        for table, name in (
            (self.comparisons, "{comparison}"),
            (self.further, "{model} on {test_set}"),
            (self.further_comparisons, "{comparison} on {test_set}"),
        ):
            told = {unlike for _, unlike in marks}
            marks += [
                (name.format_map(row), row["unlike"]) for row in table.rows if row["unlike"] not in told
            ]
        for note in unlike_notes(marks):
            log.warning("%s", note)

    @cached_property
    def protocol_runs(self) -> ProtocolRuns:
        return ProtocolRuns(load_paper(), self.runs)

    @cached_property
    def tables(self) -> dict[str, Table]:
        tables = (
            self.summary,
            *paper_tables(self.protocol_runs, self.costs),
            ablation_table(self.protocol_runs, self.costs),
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


def write_tables(folders: Sequence[Path], out: Path) -> Table:
    """Write under `out`/tables, and return the summary."""
    evidence = Evidence(folders)
    evidence.write_tables(out)
    return evidence.summary
