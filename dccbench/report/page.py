"""The report: one HTML file that needs nothing beside it, and names no folder, user or machine."""

from dataclasses import replace
from pathlib import Path

import jinja2

from dccbench.records.atomic import write_atomically
from dccbench.records.formats import clock_text
from dccbench.records.migrations import learning_curve
from dccbench.records.probes import bundled_probes
from dccbench.records.status import run_status
from dccbench.report import findings, marks, words
from dccbench.report.audit.table import audit_parts, audit_table
from dccbench.report.data import ReportData
from dccbench.report.figures.gallery import Gallery
from dccbench.report.files import may_replace, write_files
from dccbench.report.rows import grouped, rows_of
from dccbench.report.scaling import findings as scaling
from dccbench.report.scaling.tables import scaling_tables
from dccbench.report.tables.columns import verdict_text
from dccbench.report.tables.studies import ranking
from dccbench.report.tables.views import VIEWS

# Every release's page has it.
_SIGNATURE = "<title>dccbench report</title>"


def write_page(
    data: ReportData, page: Path, figures: Path | None = None, *, diagnostics: bool = False
) -> int:
    """Return how many files it wrote under `figures`."""
    may_replace(page, _SIGNATURE)
    gallery = Gallery(data, exports=bool(figures), diagnostics=diagnostics)
    answers = {key: findings.findings_of(data, study) for key, study in data.studies.items()}
    audit = audit_table(data.protocols, data.costs, bundled_probes(), data.sweep_of_dcc)
    rankings = {key: replace(ranking(data, [s]), name=f"ranking-{s.tag}") for key, s in data.studies.items()}
    html = _template().render(
        data=data,
        tables={name: view(data) for name, view in VIEWS.items()},
        gallery=gallery,
        opening=findings.opening_of(data, answers, audit),
        answers=answers,
        rankings=rankings,
        evaluations=grouped((row for row in rows_of(data.frames.scores) if row["evaluation"]), "run"),
        audit=audit,
    )
    if figures:
        write_files(figures, gallery.files)
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, html, durable=False)
    return len(gallery.files)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dccbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    helpers = (audit_parts, clock_text, learning_curve, run_status, scaling_tables, verdict_text)
    environment.globals |= {"findings": findings, "marks": marks, "scaling": scaling, "words": words}
    environment.globals |= {each.__name__: each for each in helpers}
    return environment.get_template("report.html")
