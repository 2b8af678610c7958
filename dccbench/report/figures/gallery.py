"""Every picture of a report, drawn once and sorted by where the page shows it."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from dccbench.records.scaling import Scaling
from dccbench.report.evidence import Evidence
from dccbench.report.figures.axes import axis_plots
from dccbench.report.figures.curves import curve_plots
from dccbench.report.figures.scaling import scaling_figures
from dccbench.report.figures.spectrum import spectrum_plots
from dccbench.report.figures.studies import study_plots
from dccbench.report.figures.style import Plot, house_style, render, save
from dccbench.report.stats.unlike import hardware_text

_SCALING_CAPTIONS = {
    "scaling_time": "Time against tokens",
    "scaling_memory": "Peak memory against tokens",
    "scaling_macs": "MACs against tokens",
    "scaling_speedup": "Speed relative to fused attention",
}


@dataclass(frozen=True)
class Picture:
    name: str
    """The kind of plot, such as `effects` or `scaling_time`."""
    caption: str
    png_base64: str


@dataclass(frozen=True)
class Gallery:
    of_study: dict[str, list[Picture]]
    """By the study's key."""
    of_question: dict[tuple[str, str], Picture]
    """By the study's key and the question's text. A question with one comparison has none."""
    of_spectra: list[Picture]
    of_sweeps: list[list[Picture]]
    """In the order of the evidence's sweeps."""
    blocks: Picture | None
    files: list[Path]


def draw_gallery(evidence: Evidence, folder: Path | None) -> Gallery:
    """With a folder, also write each figure there as a PNG and a PDF."""
    files: list[Path] = []

    def draw(plots: Iterable[Plot], prefix: str) -> list[Picture]:
        pictures = []
        for plot in plots:
            png = save(plot.figure, folder, prefix + plot.name) if folder else render(plot.figure, "png")
            if folder:
                files.extend(folder / f"{prefix}{plot.name}.{kind}" for kind in ("png", "pdf"))
            pictures.append(Picture(plot.name, plot.caption, base64.b64encode(png).decode()))
        return pictures

    with house_style():
        of_study = {
            study.key: draw(chain(study_plots(study), axis_plots(study), curve_plots(study)), f"{study.key}-")
            for study in evidence.studies
        }
        of_spectra = [
            picture
            for run, spectrum in evidence.spectra.items()
            for picture in draw(spectrum_plots(spectrum), f"{run.name}-")
        ]
        of_sweeps = [
            draw(_scaling_plots(sweep), f"sweep{number}-" if number > 1 else "")
            for number, sweep in enumerate(evidence.sweeps, start=1)
        ]
    return Gallery(of_study, {}, of_spectra, of_sweeps, None, files)


def _scaling_plots(sweep: Scaling) -> list[Plot]:
    return [
        Plot(name, f"{_SCALING_CAPTIONS[name]}, on {hardware_text(sweep.hardware)}.", figure)
        for name, figure in scaling_figures(sweep).items()
    ]
