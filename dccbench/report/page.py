"""The report: one HTML file that needs nothing beside it."""

import base64
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import jinja2

from dccbench.records.atomic import write_atomically
from dccbench.records.formats import clock_text
from dccbench.records.probes import bundled_probes
from dccbench.records.scaling import Scaling
from dccbench.report.audit.table import audit_table
from dccbench.report.evidence import Evidence
from dccbench.report.figures.axes import axis_plots
from dccbench.report.figures.curves import curve_plots
from dccbench.report.figures.scaling import scaling_figures
from dccbench.report.figures.spectrum import spectrum_plots
from dccbench.report.figures.studies import study_plots
from dccbench.report.figures.style import Plot, house_style, render, save
from dccbench.report.progress import progress_text
from dccbench.report.scaling.findings import scaling_findings, scaling_tables
from dccbench.report.stats.findings import findings_of, unanswered
from dccbench.report.stats.marks import marked
from dccbench.report.stats.unlike import hardware_text
from dccbench.report.tables.ranking import ranking_table
from dccbench.report.tables.table import Table, printable

_SCALING_CAPTIONS = {
    "scaling_time": "Time against tokens",
    "scaling_memory": "Peak memory against tokens",
    "scaling_macs": "MACs against tokens",
    "scaling_speedup": "Speed relative to fused attention",
}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    png_base64: str


@dataclass(frozen=True)
class Sweep:
    record: Scaling
    findings: list[str]
    tables: list[Table]
    pictures: list[Picture]


def write_page(evidence: Evidence, page: Path, figures: Path | None) -> None:
    def draw(plots: Iterable[Plot], prefix: str) -> list[Picture]:
        pictures = []
        for plot in plots:
            png = save(plot.figure, figures, prefix + plot.name) if figures else render(plot.figure, "png")
            pictures.append(Picture(plot.name, plot.caption, base64.b64encode(png).decode()))
        return pictures

    with house_style():
        study_pictures = {
            study.key: draw(chain(study_plots(study), axis_plots(study), curve_plots(study)), f"{study.key}-")
            for study in evidence.studies
        }
        spectrum_pictures = [
            picture
            for folder, spectrum in evidence.spectra.items()
            for picture in draw(spectrum_plots(spectrum), f"{folder.name}-")
        ]
        sweeps = [
            Sweep(
                sweep,
                scaling_findings(sweep),
                scaling_tables(sweep),
                draw(_scaling_plots(sweep), f"sweep{number}-" if number > 1 else ""),
            )
            for number, sweep in enumerate(evidence.sweeps, start=1)
        ]
    findings = {study.key: findings_of(study) for study in evidence.studies}
    audit = audit_table(evidence.protocol_runs, evidence.costs, bundled_probes(), evidence.sweep)
    html = _template().render(
        evidence=evidence,
        tables=evidence.tables,
        sweeps=sweeps,
        audit=audit,
        audit_parts=_by_verdict(audit),
        findings=findings,
        rankings={s.key: replace(ranking_table([s]), name=f"ranking-{s.key}") for s in evidence.studies},
        unanswered=unanswered([finding for own in findings.values() for finding in own]),
        study_pictures=study_pictures,
        spectrum_pictures=spectrum_pictures,
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, html, durable=False)


def _scaling_plots(sweep: Scaling) -> list[Plot]:
    return [
        Plot(name, f"{_SCALING_CAPTIONS[name]}, on {hardware_text(sweep.hardware)}.", figure)
        for name, figure in scaling_figures(sweep).items()
    ]


def _by_verdict(audit: Table) -> dict[str, Table]:
    parts = {
        verdict: [row for row in audit.rows if row["verdict"] == verdict]
        for verdict in dict.fromkeys(["differs", "agrees", *(row["verdict"] for row in audit.rows)])
    }
    return {
        verdict: replace(audit, name=f"audit-{verdict.replace(' ', '-')}", rows=rows, notes=())
        for verdict, rows in parts.items()
        if rows
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dccbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "clock": clock_text,
        "command": lambda words: printable(shlex.join(words)),
        "hardware": hardware_text,
        "marked": marked,
        "progress": progress_text,
    }
    return environment.get_template("report.html")
