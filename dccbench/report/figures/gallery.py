"""Every picture of a report, drawn once and sorted by where the page shows it."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from dccbench.report.evidence import Evidence
from dccbench.report.figures.axes import axis_plots
from dccbench.report.figures.blocks import blocks_plot
from dccbench.report.figures.costs import cost_plots
from dccbench.report.figures.curves import curve_plots
from dccbench.report.figures.names import slug, stems, unused
from dccbench.report.figures.rows import effects_plot, ranking_plot
from dccbench.report.figures.scaling import scaling_plots
from dccbench.report.figures.spectrum import spectrum_plots
from dccbench.report.figures.style import Plot, house_style, render, save
from dccbench.report.stats.comparisons import Comparison, compare
from dccbench.report.stats.studies import Study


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


class _Press:
    """Turns plots into pictures one at a time, so that their figures do not pile up."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.files: list[Path] = []
        self._names: set[str] = set()

    def one(self, plot: Plot, stem: str = "", detail: str = "") -> Picture:
        if self.folder:
            name = unused("-".join(filter(None, [stem, plot.name, detail])), self._names)
            png = save(plot.figure, self.folder, name)
            self.files += [self.folder / f"{name}.png", self.folder / f"{name}.pdf"]
        else:
            png = render(plot.figure, "png")
        return Picture(plot.name, plot.caption, base64.b64encode(png).decode())

    def each(self, plots: Iterable[Plot], stem: str) -> list[Picture]:
        return [self.one(plot, stem) for plot in plots]


def draw_gallery(evidence: Evidence, folder: Path | None) -> Gallery:
    """With a folder, also write each figure there as a PNG and a PDF."""
    press, of_study, of_question = _Press(folder), {}, {}
    study_stems = stems([(study.suites, study.heading.split(", ")) for study in evidence.studies])
    with house_style():
        for study, stem in zip(evidence.studies, study_stems, strict=True):
            of_study[study.key] = press.each(study_plots(study), stem)
            for text, picture in _question_pictures(study, of_study[study.key], press, stem):
                of_question[study.key, text] = picture
        of_spectra = [
            picture
            for spectrum, stem in zip(evidence.spectra.values(), _spectrum_stems(evidence), strict=True)
            for picture in press.each(spectrum_plots(spectrum), stem)
        ]
        # The first sweep's files have the names that `scaling` gives them.
        sweep_stems = ["", *stems([(sweep.hardware.name, ()) for sweep in evidence.sweeps[1:]])]
        of_sweeps = [
            press.each(scaling_plots(sweep), stem)
            for sweep, stem in zip(evidence.sweeps, sweep_stems, strict=False)
        ]
        blocks = press.one(blocks_plot())
    return Gallery(of_study, of_question, of_spectra, of_sweeps, blocks, press.files)


def study_plots(study: Study) -> Iterator[Plot]:
    rows = filter(None, [ranking_plot(study), effects_plot(compare(study))])
    for plot in chain(rows, cost_plots(study), axis_plots(study), curve_plots(study)):
        yield _placed(plot, study)


def _placed(plot: Plot, study: Study) -> Plot:
    return replace(plot, caption=f"{study.suites} ({study.heading}). {plot.caption}")


def _question_pictures(
    study: Study, drawn: list[Picture], press: _Press, stem: str
) -> Iterator[tuple[str, Picture]]:
    questions: dict[str, list[Comparison]] = defaultdict(list)
    for comparison in compare(study):
        if comparison.difference.mean is not None:
            questions[comparison.question.text].append(comparison)
    for text, comparisons in questions.items():
        if len(questions) == 1:
            yield from ((text, picture) for picture in drawn if picture.name == "effects")
        elif plot := effects_plot(comparisons):
            yield text, press.one(_placed(plot, study), stem, slug(text))


def _spectrum_stems(evidence: Evidence) -> list[str]:
    specs = {run.folder: run.spec for run in evidence.runs}
    own = [specs[folder] for folder in evidence.spectra]
    return stems([(f"{spec.suite} {spec.model.name}", [f"seed{spec.seed}"]) for spec in own])
