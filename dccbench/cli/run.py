"""`dccbench run` and `dccbench submit`."""

import logging
import shlex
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

log = logging.getLogger(__name__)


@o.with_run_options
def run(suite: o.SuiteName, **options: Any) -> None:
    """Train a suite here and write its tables. Finished runs are skipped, and stopped ones resume."""
    from dccbench.study.choices import ALL_DIVERGED
    from dccbench.training.task import BUSY

    out, causes = Path(options["out"]), {}
    try:
        results = dccbench.run(suite, **options)
    except dccbench.RunsFailedError as error:
        results, causes = error.results, error.causes
    except Stopped as stop:
        if (results := stop.results) is None:
            log.info("To go on, launch the same command again:\n  %s", shlex.join(command_line()))
            raise typer.Exit(128 + stop.signal if is_first_rank() else 0) from None
    if not is_first_rank():
        return
    print_summary(results.evidence, [out], out)
    if failed := [name for name, cause in causes.items() if cause != BUSY]:
        arms = [name for name in failed if causes[name] == ALL_DIVERGED]
        for name in arms:
            log.info("%s: %s.", name, ALL_DIVERGED)
        if count := len(failed) - len(arms):
            log.info("%d run(s) failed. `dccbench status %s` gives the causes.", count, shlex.quote(str(out)))
        raise typer.Exit(1)
    if causes:
        raise InputError(f"another process is training {len(causes)} of these runs. Wait for it, or stop it.")


@o.with_run_options
def submit(
    suite: o.SuiteName,
    cluster: Annotated[str, Option(metavar="PROFILE", help="A bundled cluster profile, or a TOML file.")],
    slurm: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Change a key of the profile.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the runs and the script; queue nothing.")
    ] = False,
    wait: Annotated[bool, Option("--wait", help="Stay until the jobs end, then print the summary.")] = False,
    **options: Any,
) -> None:
    """Queue a suite on SLURM. Runs that are finished or already queued are left alone."""
    # The jobs' ids are printed before the wait.
    submitted = dccbench.submit(suite, cluster=cluster, slurm=slurm, dry_run=dry_run, **options)
    show_submission(submitted, Path(options["out"]), wait=wait)
