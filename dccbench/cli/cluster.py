"""`dccbench submit`, `status` and `cancel`."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from dccbench.cli import options as o
from dccbench.cli.console import print_grid, print_json
from dccbench.cli.tables import print_summary

if TYPE_CHECKING:
    from dccbench.cluster.submit import Submitted
    from dccbench.records.status import RunStatus
    from dccbench.spec.study import Point

_NUMERIC = ("Step", "Top-1", "Left", "Restarts")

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
    from dccbench.report.results import write_tables

    write_tables([out], out)
    print_summary(submitted.results().data, out)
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
    """Show each study's runs: which is which, its state, and why any is waiting or has failed."""
    from dccbench.cluster.status import read_status, sweep_status
    from dccbench.records.study import record_path

    found = read_status(folder)
    if as_json:
        print_json(found.as_rows())
        return
    sweep = sweep_status(folder)
    if sweep or not found.studies:
        print(sweep or f"{folder} holds no runs.")
    for number, study in enumerate(found.studies):
        record = f" ({record_path(folder, study.name)})" if study.name else ""
        print("\n" * bool(number or sweep) + f"{study.suite} on {study.data}{record}")
        rows = [_cells(status, found.values.get(status.run, {})) for status in study.runs]
        shown = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        print_grid(shown, [[row[heading] for heading in shown] for row in rows], _NUMERIC)
        for note in study.notes:
            print(note)
    ended_early = [each for each in found.runs if not (each.is_active or each.state == "finished")]
    if resumable := [status for status in ended_early if status.cause != "all_diverged"]:
        advice = "Launching the same command again resumes these runs."
        print("", *map(_explanation, resumable), advice, sep="\n")


def _cells(status: "RunStatus", values: "Point") -> dict[str, str]:
    from dccbench.records.formats import clock_text
    from dccbench.study.stages import values_text

    is_short = status.reason and status.state in ("pending", "finished")
    return {
        "Run": status.run,
        "Values": values_text(values),
        "Date": f"{status.date.astimezone():%Y-%m-%d}" if status.date else "",
        "State": _kind(status.is_trial) + status.state + (f" ({status.reason})" if is_short else ""),
        "Step": "" if status.state == "finished" else f"{status.step}/{status.steps}",
        "Top-1": "" if status.top1 is None else f"{status.top1:.2f}",
        "Left": "" if status.seconds_left is None else clock_text(status.seconds_left),
        "Restarts": str(status.restarts or ""),
        "Job": status.job_id or "",
    }


def _explanation(status: "RunStatus") -> str:
    return f"{status.run} {status.state}: {status.reason}" + (f"\n  log: {status.log}" if status.log else "")


def cancel(folder: o.Folder) -> None:
    """Cancel this folder's jobs. Running ones save first, and can be submitted again."""
    from dccbench.cluster.status import cancel_folder
    from dccbench.records.folder import check_output_folder

    check_output_folder(folder)
    job_ids = cancel_folder(folder)
    print(
        f"Cancelled {len(job_ids)} job(s): {', '.join(job_ids)}."
        if job_ids
        else f"{folder} has no jobs in the queue."
    )
