"""Gather the records in one or more output folders, and make every table from them."""

from collections.abc import Sequence
from pathlib import Path

from dccbench.records.costs import read_costs
from dccbench.records.scaling import Scaling, fullest_sweep
from dccbench.records.spectrum import Spectrum
from dccbench.report.scaling.findings import scaling_tables
from dccbench.report.stats.comparisons import comparisons_table
from dccbench.report.stats.groups import merge_folders
from dccbench.report.stats.protocols import ProtocolRuns
from dccbench.report.stats.studies import find_studies
from dccbench.report.tables.ablation import ablation_table
from dccbench.report.tables.gates import gate_table
from dccbench.report.tables.paper import paper_tables
from dccbench.report.tables.summary import summary_table
from dccbench.report.tables.table import Table
from dccbench.spec.paper import load_paper

TABLES = "tables"


class Evidence:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.runs = merge_folders(folders)
        self.costs = read_costs(folders)
        self.studies = find_studies(self.runs)
        self.spectra = {run.folder: found for run in self.runs if (found := Spectrum.read(run.folder))}
        self.sweeps = [sweep for folder in dict.fromkeys(folders) if (sweep := Scaling.read(folder))]
        self.sweep = fullest_sweep(folders)
        protocol_runs = ProtocolRuns(load_paper(), self.runs)
        tables = (
            summary_table(self.runs),
            *paper_tables(protocol_runs, self.costs),
            ablation_table(protocol_runs, self.costs),
            comparisons_table(self.studies),
            gate_table(list(self.spectra.values())),
            # Sweeps do not merge, since each belongs to one machine.
            *(scaling_tables(self.sweep) if self.sweep else ()),
        )
        self.tables = {table.name: table for table in tables}


def write_tables(folders: Sequence[Path], out: Path) -> Table:
    """Write under `out`/tables, and return the summary."""
    tables = Evidence(folders).tables
    for table in tables.values():
        table.write(out / TABLES)
    return tables["summary"]
