"""`dccbench report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dccbench.cli.tables import Against, Exclude, Studies, read_selected
from dccbench.errors import InputError


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders that were passed to --out.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="By default, report.html in the first DIR.")
    ] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also write each plot here, as PNG and PDF.")
    ] = None,
    diagnostics: Annotated[
        bool, Option("--diagnostics", help="With --figures, also write the curves that diagnose a run.")
    ] = False,
    study: Studies = None,
    exclude: Exclude = None,
    against: Against = None,
) -> None:
    """Write one offline HTML page with the findings, tables, plots and every run's provenance."""
    page = out or folders[0] / "report.html"
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"--out {page}: give a file name that ends in .html.")

    from dccbench.report.page import write_page

    files = write_page(
        read_selected(folders, study, exclude, against), page, figures, diagnostics=diagnostics
    )
    print(f"Report: {page}")
    if files:
        print(f"Plots:  {figures} ({files} files)")
