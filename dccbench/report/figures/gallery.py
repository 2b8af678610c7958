"""Every picture of a report, drawn once and sorted by where the page shows it."""

import base64
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from itertools import chain, count

from PIL import Image

from dccbench.report.data import ReportData, on_further_sets
from dccbench.report.figures.axes import axis_plots, resolution_plots
from dccbench.report.figures.costs import cost_plots, throughput_plots
from dccbench.report.figures.curves import curve_plots
from dccbench.report.figures.effects import effects_plot, ranking_plot, sizes_plot
from dccbench.report.figures.scaling import scaling_plots
from dccbench.report.figures.spectrum import spectrum_plots
from dccbench.report.figures.style import DPI, Plot, house_style, render
from dccbench.report.rows import grouped
from dccbench.report.sizes import size_pairs
from dccbench.report.studies import Study

MOST_CHARACTERS = 60
_BLOCKS = (
    "One block of GFNet and one of DCCNet, with what DCCNet adds in blue. Both multiply the spectrum of the "
    "tokens by a learned filter G. DCCNet also multiplies it by a gate α, one complex number for each image "
    "and channel, which two linear layers compute from the spectrum's mean. DCCNet has a second residual "
    "connection too, where GFNet has one around the whole block."
)


@dataclass(frozen=True)
class Picture:
    # The kind of plot, such as `effects` or `scaling_time`.
    name: str
    caption: str
    png_base64: str
    inches: float


class Gallery:
    """`exports` fills `files` with each plot as a PNG and a PDF. The diagnostic ones need `diagnostics`."""

    def __init__(self, data: ReportData, *, exports: bool = False, diagnostics: bool = False) -> None:
        self._data, self._exports, self._diagnostics, self._names = data, exports, diagnostics, set[str]()
        self.files: dict[str, bytes | None] = {}
        # By the study's key, and by that and the question. A question with one comparison has none.
        self.of_study: dict[str, list[Picture]] = {}
        self.of_question: dict[tuple[str, str], Picture] = {}
        names = stems([(study.suites, study.heading.split(", ")) for study in data.studies.values()])
        stem_of = dict(zip(data.studies.values(), names, strict=True))
        # The first sweep's files have the names that `scaling` gives them.
        sweeps = zip(
            data.sweeps, ["", *stems([(s.hardware.name, ()) for s in data.sweeps[1:]])], strict=False
        )
        with house_style():
            for study, stem in stem_of.items():
                self._draw_study(study, stem)
            self.of_sizes = [
                (pair, *self._draw([sizes_plot(pair)], f"{stem_of[pair.smaller[0]]}-{stem_of[pair.larger]}"))
                for pair in size_pairs(data)
            ]
            self.of_spectra = list(self._draw_spectra())
            self.of_sweeps = [self._draw(scaling_plots(sweep), stem) for sweep, stem in sweeps]
        blocks = {
            name: (resources.files(__package__) / name).read_bytes() for name in ("blocks.png", "blocks.pdf")
        }
        self.blocks = _picture("blocks", _BLOCKS, blocks["blocks.png"])
        self.files |= blocks if exports else {}

    def _draw(self, plots: Iterable[Plot | None], stem: str) -> list[Picture]:
        """One at a time, so that figures do not pile up."""
        pictures = []
        for plot in filter(None, plots):
            pictures.append(_picture(plot.name, plot.caption, png := render(plot.figure, "png")))
            if self._exports and (self._diagnostics or not plot.is_diagnostic):
                name = _unused(f"{stem}-{_slug(plot.name)}".strip("-"), self._names)
                self.files |= {f"{name}.png": png, f"{name}.pdf": render(plot.figure, "pdf")}
        return pictures

    def _draw_study(self, study: Study, stem: str) -> None:
        """The page shows the differences by question, and a paper may want them all in one plot."""
        self.of_study[study.key] = self._draw(
            study_plots(self._data, study, diagnostics=self._diagnostics), stem
        )
        measured = [row for row in self._data.comparisons_of(study) if row["seeds"]]
        questions = grouped(measured, "question")
        if self._exports and len(questions) > 1:
            self._draw([effects_plot(measured)], stem)
        for question, own in questions.items():
            if plot := effects_plot(own):
                named = replace(plot, name=f"effects {question * (len(questions) > 1)}")
                (self.of_question[study.key, question],) = self._draw([_placed(named, study)], stem)

    def _draw_spectra(self) -> Iterator[Picture]:
        runs = [run for run in self._data.runs if run.folder in self._data.spectra]
        names = stems([(f"{run.spec.suite} {run.spec.model.name}", [f"seed{run.spec.seed}"]) for run in runs])
        for run, stem in zip(runs, names, strict=True):
            subject = f"{run.spec.model.label}, seed {run.spec.seed} of {run.spec.suite}"
            yield from self._draw(spectrum_plots(self._data.spectra[run.folder], subject), stem)


def study_plots(data: ReportData, study: Study, *, diagnostics: bool = False) -> Iterator[Plot]:
    """Return all but its differences. Use this inside `house_style`."""
    arms = data.arms_of(study)
    further = [row for row in on_further_sets(data.means) if row["key"] == study.key]
    plots = chain(
        filter(None, [ranking_plot(arms)]),
        cost_plots(study, arms),
        # The published runs are from several machines, which their records do not tell apart.
        () if data.is_published else throughput_plots(arms),
        axis_plots(study, arms),
        resolution_plots(arms, further),
        curve_plots(arms, diagnostics=diagnostics or not data.is_published),
    )
    return (_placed(plot, study) for plot in plots)


def stems(subjects: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Return a file name for each name with its details, of which only those that tell it apart are used."""
    taken, found = set[str](), []
    for name, details in subjects:
        namesakes = [theirs for other, theirs in subjects if _slug(other) == _slug(name)]
        telling = [each for each in details if not all(each in theirs for theirs in namesakes)]
        found.append(_unused(f"{_slug(name) or 'study'}-{_slug(' '.join(telling))}".strip("-"), taken))
    return found


def _placed(plot: Plot, study: Study) -> Plot:
    return replace(plot, caption=f"{study.suites} ({study.heading}). {plot.caption}")


def _picture(name: str, caption: str, png: bytes) -> Picture:
    """A palette makes it a third of the size, and the page small enough to send."""
    image, small = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    image.quantize(128, Image.Quantize.MAXCOVERAGE).save(small, "png")
    return Picture(name, caption, base64.b64encode(small.getvalue()).decode(), image.width / DPI)


def _slug(text: str) -> str:
    """Return it in lower case, since some file systems know no other, and with no dot, which trips LaTeX."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall(r"\w+", re.sub(r"(?<=\d)\.(?=\d)", "_", plain)))[:MOST_CHARACTERS].strip("-")


def _unused(name: str, taken: set[str]) -> str:
    """Return the name, numbered if it is taken, and take it."""
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    taken.add(free := next(each for each in names if each not in taken))
    return free
