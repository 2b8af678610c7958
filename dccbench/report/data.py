"""All that some output folders hold, measured once for every view."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from dccbench.records.costs import read_costs
from dccbench.records.published import is_published_folder
from dccbench.records.scaling import Scaling
from dccbench.records.spectrum import Spectrum
from dccbench.report.compare import best_arms, compare, summarise
from dccbench.report.contrasts import bundled_contrasts, contrasts_of
from dccbench.report.frames import HELD_OUT, make_frames
from dccbench.report.protocols import Protocols
from dccbench.report.reading import Selection, model_names, read_folders
from dccbench.report.rows import Row, grouped, rows_of
from dccbench.report.studies import Study
from dccbench.spec.paper import load_paper


class ReportData:
    """`means` has a row for each arm and test set, and `compared` one for each contrast and test set."""

    def __init__(self, folders: Sequence[Path], selection: Selection | None = None) -> None:
        selection = selection or Selection()
        listing = read_folders(folders, selection)
        self.folders, self.paper, self.costs = folders, load_paper(), read_costs(folders)
        # Whether this is the project's own report, and not a user's.
        self.is_published = bool(folders) and all(map(is_published_folder, folders))
        self.runs, self.outside_scores, self.notes = listing.runs, listing.outside_scores, listing.notes
        self.frames = make_frames(listing.arms, self.paper)
        self.studies = {study.key: study for study in self.frames.studies}
        arms, against = grouped(rows_of(self.frames.arms), "key"), model_names(selection.against)
        usual = bundled_contrasts() if any(study.is_joined for study in self.frames.studies) else {}
        contrasts = [
            row
            for key, study in self.studies.items()
            for row in contrasts_of(study, arms[key], against, usual)
        ]
        self.compared = compare(self.frames, contrasts)
        means = summarise(self.frames)
        self._is_best = best_arms(self.frames, means, self.compared)
        self.means = self._with_best(means)
        self._arms = grouped(on_held_out(self.means), "key")
        self._comparisons = grouped(on_held_out(self.compared), "key")
        finals = (run for run in self.runs if not run.spec.is_trial)
        self.spectra = {run.folder: found for run in finals if (found := Spectrum.read(run.folder))}
        # Sweeps do not merge, since each belongs to one machine. The tables take the fullest.
        self.sweeps = [sweep for folder in dict.fromkeys(folders) if (sweep := Scaling.read(folder))]
        self.sweep = max(self.sweeps, key=_measured_points, default=None)
        self.sweep_of_dcc = max(
            (s for s in self.sweeps if "dcc" in s.mixers()), key=_measured_points, default=None
        )

    def arms_of(self, study: Study) -> list[Row]:
        """Return its means on the held-out split. The user's own models come first."""
        return self._arms[study.key]

    def ranked(self, study: Study) -> list[Row]:
        """Return those from best to worst, with their `rank`. Equal means share one."""
        arms = self.arms_of(study)
        top1 = pd.Series([arm["top1"] for arm in arms], dtype=float).round(9)
        ranks = top1.rank(method="min", ascending=False).sort_values(kind="stable")
        return [arms[at] | {"rank": int(ranks[at]) if arms[at]["seeds"] else None} for at in ranks.index]

    def comparisons_of(self, study: Study) -> list[Row]:
        return self._comparisons[study.key]

    def study_notes(self, rows: Iterable[Row]) -> list[str]:
        """Return the note on each study that these rows come from."""
        keys = {row.get("key") for row in rows}
        return [study.note for key, study in self.studies.items() if key in keys]

    @cached_property
    def means_by_suite(self) -> list[Row]:
        return self._with_best(on_held_out(summarise(self.frames, by_suite=True)))

    @cached_property
    def protocols(self) -> Protocols:
        return Protocols(self.paper, on_held_out(self.means), self.outside_scores)

    def _with_best(self, means: Iterable[Row]) -> list[Row]:
        return [row | {"is_best": self._is_best.get((row["arm"], row["scored_on"]))} for row in means]


def _measured_points(sweep: Scaling) -> int:
    return sum(bool(point.measured) for point in sweep.points)


def on_held_out(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["scored_on"] == HELD_OUT]


def on_further_sets(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["scored_on"] != HELD_OUT]
