"""`dccbench audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dccbench.cli import options as o
from dccbench.cli.console import print_grid, print_json
from dccbench.runtime.terminal import errors


def audit(
    folders: Annotated[
        list[Path] | None, Argument(metavar="[DIR]...", help="Folders with runs or a scaling sweep.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write the audit under DIR/tables.")] = None,
    as_json: o.Json = False,
) -> None:
    """Check the paper's claims against fresh counts and any stored runs and scaling sweep."""
    from dccbench.report.audit.table import audit_parts, audit_table
    from dccbench.report.data import ReportData
    from dccbench.report.files import write_files
    from dccbench.report.tables.writers import TABLES, table_files

    data = ReportData(folders or [folder for folder in [o.DEFAULT_OUT] if folder.is_dir()])
    errors.print("Counting every model in the paper's tables...")

    from dccbench.analysis.audit import count_printed_rows, probe

    table = audit_table(data.protocols, count_printed_rows(data.paper), probe(), data.sweep_of_dcc)
    if out:
        write_files(out / TABLES, table_files([table]))
    if as_json:
        print_json([{column.key: row[column.key] for column in table.stored} for row in table.rows])
        return
    # As footnotes, since a fifth column would not fit a terminal.
    notes = list(dict.fromkeys(row["note"] for row in table.rows if row["note"]))
    marks = {note: f" [{number}]" for number, note in enumerate(notes, start=1)}
    for part in audit_parts(table):
        print(f"{part.title}: {len(part.rows)}")
        for finding in (row["finding"] for row in part.rows if row["finding"]):
            print(f"- {finding}")
        rows = [
            [claim, paper, measured, verdict + marks.get(row["note"], "")]
            for row, (claim, paper, measured, verdict, _) in zip(part.rows, part.cells(), strict=True)
        ]
        print_grid(["Claim", "Paper", "Measured", "Verdict"], rows)
        print()
    print(*(f"{mark.strip()} {note}" for note, mark in marks.items()), "", *table.notes, sep="\n")
