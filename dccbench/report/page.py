"""The report: one HTML file that needs nothing beside it."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from dccbench.records.atomic import write_atomically
from dccbench.records.formats import clock_text
from dccbench.records.probes import bundled_probes
from dccbench.records.scaling import Scaling
from dccbench.report.audit.table import audit_table
from dccbench.report.evidence import Evidence
from dccbench.report.figures.gallery import Picture, draw_gallery
from dccbench.report.progress import progress_text
from dccbench.report.scaling.findings import scaling_findings, scaling_tables
from dccbench.report.stats.findings import findings_of, unanswered
from dccbench.report.stats.marks import marked
from dccbench.report.stats.unlike import hardware_text
from dccbench.report.tables.ranking import ranking_table
from dccbench.report.tables.table import Table, printable


@dataclass(frozen=True)
class Sweep:
    record: Scaling
    findings: list[str]
    tables: list[Table]
    pictures: list[Picture]


def write_page(evidence: Evidence, page: Path, figures: Path | None) -> None:
    gallery = draw_gallery(evidence, figures)
    sweeps = [
        Sweep(sweep, scaling_findings(sweep), scaling_tables(sweep), pictures)
        for sweep, pictures in zip(evidence.sweeps, gallery.of_sweeps, strict=True)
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
        study_pictures=gallery.of_study,
        spectrum_pictures=gallery.of_spectra,
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, html, durable=False)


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
