"""The report: one HTML file that needs nothing beside it."""

import base64
import shlex
from dataclasses import replace
from pathlib import Path

import jinja2

from dccbench.records.atomic import write_atomically
from dccbench.records.formats import clock_text
from dccbench.records.probes import bundled_probes
from dccbench.report.audit.table import audit_parts, audit_table
from dccbench.report.evidence import Evidence
from dccbench.report.figures.gallery import Picture, draw_gallery
from dccbench.report.figures.style import DPI
from dccbench.report.opening import anchor_of, opening_of, score_text, setting_text
from dccbench.report.progress import progress_text
from dccbench.report.scaling.answer import QUESTION, growth_answer, speed_answers
from dccbench.report.scaling.findings import scaling_findings, scaling_tables
from dccbench.report.stats.findings import findings_of, unanswered
from dccbench.report.stats.marks import marked
from dccbench.report.stats.studies import Study
from dccbench.report.stats.unlike import hardware_text
from dccbench.report.tables.best import with_best
from dccbench.report.tables.ranking import scores_table
from dccbench.report.tables.table import Table, printable


def write_page(evidence: Evidence, page: Path, figures: Path | None) -> list[Path]:
    """Return the files that it wrote under `figures`."""
    gallery = draw_gallery(evidence, figures)
    findings = {study.key: findings_of(study) for study in evidence.studies}
    audit = audit_table(evidence.protocol_runs, evidence.costs, bundled_probes(), evidence.sweep)
    html = _template().render(
        evidence=evidence,
        tables=evidence.tables,
        gallery=gallery,
        opening=opening_of(evidence.studies, findings, audit, evidence.sweep),
        findings=findings,
        scores={study.key: _scores(study) for study in evidence.studies},
        unanswered=unanswered([finding for own in findings.values() for finding in own]),
        audit=audit,
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, html, durable=False)
    return gallery.files


def _scores(study: Study) -> Table:
    return replace(with_best(scores_table([study]), [study]), name=f"ranking-{study.key}")


def _inches(picture: Picture) -> float:
    """Its width, from the PNG's header. The page shows every figure's type at one size."""
    return int.from_bytes(base64.b64decode(picture.png_base64[:32])[16:20]) / DPI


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
        "inches": _inches,
        "marked": marked,
        "progress": progress_text,
    }
    wording = (
        anchor_of,
        audit_parts,
        growth_answer,
        scaling_findings,
        scaling_tables,
        score_text,
        setting_text,
        speed_answers,
    )
    environment.globals |= {"scaling_question": QUESTION, **{each.__name__: each for each in wording}}
    return environment.get_template("report.html")
