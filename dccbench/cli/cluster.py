"""`dccbench submit`, `status` and `cancel`."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from dccbench.cli import options as o
from dccbench.cli.console import print_grid, print_json
from dccbench.cli.tables import write_and_print

if TYPE_CHECKING:
    from dccbench.cluster.submit import Submitted
    from dccbench.study.status import RunStatus

log = logging.getLogger(__name__)


def show_submission(submitted: "Submitted", out: Path, *, wait: bool) -> None:
    if submitted.script is not None:
        _print_dry_run(submitted)
        return
    rows = [
        [
            run.name,
            _kind(run.is_trial) + (f"queued as job {run.job_id}" if run.state == "queued" else run.state),
        ]
        for run in submitted.runs
    ]
    print_grid(["Run", ""], rows)
    print()
    if not wait and (submitted.later_runs or any(run.state != "finished" for run in submitted.runs)):
        print(f"Follow them with `dccbench status {shlex.quote(str(out))}`.")
        if submitted.next_job_id:
            print(
                f"After the trials, job {submitted.next_job_id} queues {submitted.later_runs} final run(s)."
            )
        elif submitted.later_runs:
            print(f"After the trials, submit again to queue {submitted.later_runs} final run(s).")
        if submitted.tables_job_id:
            print(f"A last job writes the tables to {out / 'tables'}.")
        return
    with waiting_for_jobs(out):
        unfinished = submitted.wait()
    write_and_print([out], out)
    for status in unfinished:
        log.info("%s", _explanation(status))
    if unfinished:
        raise typer.Exit(1)


def _kind(is_trial: bool) -> str:
    return "trial, " if is_trial else ""


def _print_dry_run(submitted: "Submitted") -> None:
    profile = submitted.profile
    rows = [[run.name, f"{run.steps:,}", _kind(run.is_trial) + run.state] for run in submitted.runs]
    print_grid(["Run", "Steps", ""], rows, ["Steps"])
    print(
        f"\nEach run: {profile.nodes} node(s), {profile.gpus_per_node} GPU(s) a node, "
        f"{profile.ranks} rank(s) of {profile.cpus_per_task} CPU(s), "
        f"{profile.time_minutes} minutes between requeues. "
        f"At most {profile.jobs_at_once * profile.runs_per_job} run at once"
        + (f", {profile.runs_per_job} to a job." if profile.runs_per_job > 1 else ".")
    )
    if submitted.later_runs:
        print(f"After the trials, a job with one CPU queues {submitted.later_runs} final run(s).")
    print()
    if submitted.script:
        print(submitted.script)
    print("Nothing was queued.")


@contextmanager
def waiting_for_jobs(out: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.info("No longer waiting. The jobs go on; `dccbench cancel %s` stops them.", shlex.quote(str(out)))
        raise


def status(folder: o.Folder, as_json: o.Json = False) -> None:
    """Show each run's state, and why any is waiting or has failed."""
    from dccbench.cluster.search_status import read_status
    from dccbench.cluster.status import sweep_status
    from dccbench.records.formats import clock_text
    from dccbench.study.choices import ALL_DIVERGED

    found = read_status(folder)
    statuses = found.runs
    if as_json:
        print_json([asdict(status) for status in statuses])
        return
    sweep = sweep_status(folder)
    if not statuses:
        print(sweep or f"{folder} holds no runs.")
        return
    if sweep:
        print(sweep, end="\n\n")
    rows = [
        [
            status.run,
            _kind(status.is_trial)
            + status.state
            + (f" ({status.reason})" if status.reason and status.state in ("pending", "finished") else ""),
            f"{status.step}/{status.steps}",
            "" if status.top1 is None else f"{status.top1:.2f}",
            "" if status.seconds_left is None else clock_text(status.seconds_left),
            str(status.restarts),
            status.job_id or "",
        ]
        for status in statuses
    ]
    numeric = ["Step", "Top-1", "Left", "Restarts"]
    print_grid(["Run", "State", *numeric, "Job"], rows, numeric)
    if any(status.is_trial for status in statuses):
        print("A trial's top-1 is on validation images.")
    for search in found.searches:
        print(f"\n{search}")
    ended_early = [each for each in statuses if each.reason and each.state not in ("pending", "finished")]
    if ended_early := [status for status in ended_early if status.reason != ALL_DIVERGED]:
        print(
            "",
            *map(_explanation, ended_early),
            "Launching the same command again resumes these runs.",
            sep="\n",
        )


def _explanation(status: "RunStatus") -> str:
    return f"{status.run} {status.state}: {status.reason}" + (f"\n  log: {status.log}" if status.log else "")


def cancel(folder: o.Folder) -> None:
    """Cancel this folder's jobs. Running ones save first, and can be submitted again."""
    from dccbench.cluster.search_status import cancel_folder
    from dccbench.records.folder import check_output_folder

    check_output_folder(folder)
    job_ids = cancel_folder(folder)
    print(
        f"Cancelled {len(job_ids)} job(s): {', '.join(job_ids)}."
        if job_ids
        else f"{folder} has no jobs in the queue."
    )
