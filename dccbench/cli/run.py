"""`dccbench run` and `dccbench submit`."""

import logging
import shlex
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import dccbench
from dccbench.cli import options as o
from dccbench.cli.cluster import show_submission
from dccbench.cli.console import command_line
from dccbench.cli.tables import print_summary
from dccbench.errors import InputError, Stopped
from dccbench.runtime.terminal import is_first_rank
from dccbench.spec.request import SuiteRequest, from_keywords

log = logging.getLogger(__name__)


@o.with_run_flags()
def run(suite: o.SuiteName, **options: Any) -> None:
    """Train a suite here and write its tables. Finished runs are skipped, and stopped ones resume."""
    out, unfinished = _folder(suite, options), {}
    try:
        results = dccbench.run(suite, **options)
    except dccbench.RunsFailedError as error:
        results, unfinished = error.results, dict(error.statuses)
    except Stopped as stop:
        if (results := stop.results) is None:
            log.info("To go on, launch the same command again:\n  %s", shlex.join(command_line()))
            raise typer.Exit(128 + stop.signal if is_first_rank() else 0) from None
    if not is_first_rank():
        return
    print_summary(results.data, out, trained=True)
    causes = Counter(status.cause for status in unfinished.values())
    for name, status in unfinished.items():
        if status.cause == "all_diverged":
            log.info("%s: %s.", name, status.reason)
    if count := causes["error"] + causes["diverged"]:
        log.info("%d run(s) failed. `dccbench status %s` gives the causes.", count, shlex.quote(str(out)))
    if causes.keys() - {"busy"}:
        raise typer.Exit(1)
    if count := causes["busy"]:
        raise InputError(f"another process is training {count} of these runs. Wait for it, or stop it.")


def _folder(suite: str, options: dict[str, Any]) -> Path:
    return from_keywords(SuiteRequest, "run", suite=suite, out=options["out"]).folder


@o.with_run_flags()
def submit(
    suite: o.SuiteName,
    cluster: Annotated[str, Option(metavar="PROFILE", help="A bundled cluster profile, or a TOML file.")],
    slurm: o.Slurm = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the runs and the script; queue nothing.")
    ] = False,
    wait: Annotated[bool, Option("--wait", help="Stay until the jobs end, then print the summary.")] = False,
    **options: Any,
) -> None:
    """Queue a suite on SLURM. Runs that are finished or already queued are left alone."""
    # The jobs' ids are printed before the wait.
    submitted = dccbench.submit(suite, cluster=cluster, slurm=slurm, dry_run=dry_run, **options)
    show_submission(submitted, _folder(suite, options), wait=wait)
