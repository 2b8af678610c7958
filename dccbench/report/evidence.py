"""Gather the records in one or more output folders, and make every table from them."""

from collections.abc import Sequence
from pathlib import Path

from dccbench.records.costs import read_costs
from dccbench.records.scaling import Scaling, fullest_sweep
from dccbench.records.spectrum import Spectrum
from dccbench.report.ablation import ablation_table
from dccbench.report.comparisons import comparisons_table
from dccbench.report.gates import gate_table
from dccbench.report.groups import merge_folders
from dccbench.report.paper_tables import paper_tables
from dccbench.report.protocols import Eligible
from dccbench.report.scaling import scaling_tables
from dccbench.report.studies import find_studies
from dccbench.report.summary import summary_table
from dccbench.spec.paper import load_paper


class Evidence:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.runs = merge_folders(folders)
        self.costs = read_costs(folders)
        self.studies = find_studies(self.runs)
        self.spectra = {run.folder: found for run in self.runs if (found := Spectrum.read(run.folder))}
        self.sweeps = [sweep for folder in dict.fromkeys(folders) if (sweep := Scaling.read(folder))]
        self.sweep = fullest_sweep(folders)
        eligible = Eligible(load_paper(), self.runs)
        tables = (
            summary_table(self.runs),
            *paper_tables(eligible, self.costs),
            ablation_table(eligible, self.costs),
            comparisons_table(self.studies),
            gate_table(list(self.spectra.values())),
            # Sweeps do not merge, since each belongs to one machine.
            *(scaling_tables(self.sweep) if self.sweep else ()),
        )
        self.tables = {table.name: table for table in tables}
