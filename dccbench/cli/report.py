"""`dccbench report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dccbench.cli.tables import Against
from dccbench.errors import InputError


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders that were passed to --out.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="By default, report.html in the first DIR.")
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also write each plot here, as PNG and PDF.")
    ] = None,
    against: Against = None,
) -> None:
    """Write one offline HTML page with the findings, tables, plots and every run's provenance."""
    page = out or folders[0] / "report.html"
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"--out {page}: give a file name that ends in .html.")

    from dccbench.report.evidence import Evidence
    from dccbench.report.page import write_page

    plots = write_page(Evidence(folders, against or (), by_label=True), page, figures)
    print(f"Report: {page}")
    if plots:
        print(f"Plots:  {figures} ({len(plots)} file{'s' * (len(plots) > 1)})")
