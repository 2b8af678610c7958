"""The command line. Each command imports what it needs, so that `--help` and `tables` skip torch."""

import io
import sys
from typing import Annotated

import typer

from dccbench import __version__
from dccbench.cli import (
    audit,
    cluster,
    data,
    doctor,
    evaluate,
    inspect,
    report,
    run,
    scaling,
    spectrum,
    tables,
)
from dccbench.errors import InputError
from dccbench.runtime.terminal import errors, showing_log

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("run")(run.run)
app.command("submit")(run.submit)
app.command("status")(cluster.status)
app.command("cancel")(cluster.cancel)
app.command("doctor")(doctor.doctor)
app.command("tables")(tables.tables)
app.command("report")(report.report)
app.command("audit")(audit.audit)
app.command("profile")(inspect.profile)
app.command("scaling")(scaling.scaling)
app.command("eval")(evaluate.evaluate)
app.command("spectrum")(spectrum.spectrum)
app.command("list")(inspect.list_presets)
app.add_typer(data.commands, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train DCCNet and its baselines under one budget, and write the paper's tables."""


def run_command() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may have no ± or accents
    try:
        with showing_log(always=True):
            app(prog_name="dccbench")
    except InputError as error:
        errors.print(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        if error.filename is None:
            raise
        errors.print(f"Error: {error.filename}: {error.strerror}. Check the path and its permissions.")
        sys.exit(2)
