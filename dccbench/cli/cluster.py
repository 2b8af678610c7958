"""`dccbench submit`, `status` and `cancel`."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dccbench.cli import options as o
from dccbench.cli.console import print_grid, print_json
from dccbench.cli.run import command_line
from dccbench.cli.tables import write_and_print
from dccbench.errors import InputError

if TYPE_CHECKING:
    from dccbench.cluster.status import RunStatus
    from dccbench.cluster.submit import Submission
    from dccbench.training.task import Task

log = logging.getLogger(__name__)


def submit(
    suite: o.SuiteName,
    cluster: Annotated[str, Option(metavar="PROFILE", help="A bundled cluster profile, or a TOML file.")],
    slurm: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Change a key of the profile.")
    ] = None,
    data: o.Data = None,
    out: o.Out = o.DEFAULT_OUT,
    models: o.Models = None,
    seeds: o.Seeds = None,
    settings: o.Settings = None,
    init: o.Init = None,
    device: Annotated[o.DeviceName | None, Option(help="By default, cuda if the profile has GPUs.")] = None,
    workers: o.Workers = None,
    threads: o.Threads = None,
    micro_batch: o.MicroBatch = None,
    compiled: o.Compile = None,
    cuda_graph: o.CudaGraph = None,
    checkpoint_minutes: o.CheckpointMinutes = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the runs and the script; queue nothing.")
    ] = False,
    wait: Annotated[bool, Option("--wait", help="Stay until the jobs end, then print the summary.")] = False,
) -> None:
    """Queue a suite on SLURM. Runs that are finished or already queued are left alone."""
    from dccbench.cluster import scheduler
    from dccbench.cluster.script import check_path
    from dccbench.cluster.submit import Submission
    from dccbench.spec.cluster import load_profile
    from dccbench.spec.options import Options
    from dccbench.spec.suite import load_suite

    loaded = load_suite(suite, data=data, models=models, seeds=seeds, settings=settings or ())
    profile = load_profile(cluster, slurm or ())
    if device == "cuda" and not profile.gpus_per_node:
        raise InputError(f"{cluster}: gpus_per_node is 0, but --device is cuda. Use a profile with GPUs.")
    check_path(out.resolve())
    submission = Submission.new(profile, out.resolve())
    if not dry_run or scheduler.is_installed():
        submission.check_with_slurm(cluster)

    from dccbench.study.plan import plan

    options = Options(
        device=o.device_type(device) or profile.device,
        workers=workers,
        threads=threads or loaded.cpu_threads,
        micro_batch=micro_batch,
        compile=compiled,
        cuda_graph=cuda_graph,
        checkpoint_minutes=profile.checkpoint_minutes if checkpoint_minutes is None else checkpoint_minutes,
    )
    tasks = plan(
        loaded, submission.out, options, init=init, ranks=profile.ranks, command=command_line()
    ).tasks
    if dry_run:
        _print_dry_run(submission, tasks)
        return
    scheduler.wait_for_ending_jobs(submission.out)
    standings = submission.standings(tasks)
    queued = submission.queue(tasks)
    names = [task.folder.name for task in tasks]
    rows = [
        [name, f"queued as job {queued[name]}" if name in queued else standing]
        for name, standing in zip(names, standings, strict=True)
    ]
    print_grid(["Run", ""], rows)
    if wait or set(standings) == {"finished"}:
        print()
        _wait(out, names)
    else:
        print(f"\nFollow them with `dccbench status {shlex.quote(str(out))}`.")
        print(f"A last job writes the tables to {out / 'tables'}.")


def _print_dry_run(submission: "Submission", tasks: Sequence["Task"]) -> None:
    profile, standings = submission.profile, submission.standings(tasks)
    rows = [
        [task.folder.name, f"{task.spec.steps:,}", standing]
        for task, standing in zip(tasks, standings, strict=True)
    ]
    print_grid(["Run", "Steps", ""], rows, ["Steps"])
    print(
        f"\nEach run: {profile.nodes} node(s), {profile.gpus_per_node} GPU(s) a node, "
        f"{profile.ranks} rank(s) of {profile.cpus_per_task} CPU(s), "
        f"{profile.time_minutes} minutes between requeues. At most {profile.max_parallel} run at once.\n"
    )
    if count := standings.count("to queue"):
        print(submission.main_job().script(count))
    print("Nothing was queued.")


def _wait(out: Path, names: Sequence[str]) -> None:
    from dccbench.cluster.status import read_status, wait_for_jobs

    last_line = ""

    def report(statuses: list["RunStatus"]) -> None:
        nonlocal last_line
        own = [status for status in statuses if status.run in names]
        states = ", ".join(
            f"{count} {state}" for state, count in sorted(Counter(s.state for s in own).items())
        )
        line = f"{states}; {100 * sum(s.step for s in own) // sum(s.steps for s in own)}% of steps"
        if line != last_line:
            log.info("%s", last_line := line)

    try:
        wait_for_jobs(out, report)
    except KeyboardInterrupt:
        log.info("No longer waiting. The jobs go on; `dccbench cancel %s` stops them.", shlex.quote(str(out)))
        raise
    write_and_print([out], out)
    if unfinished := [
        status for status in read_status(out) if status.run in names and status.state != "finished"
    ]:
        for status in unfinished:
            log.info("%s", _explanation(status))
        raise typer.Exit(1)


def status(folder: o.Folder, as_json: o.Json = False) -> None:
    """Show each run's state, and why any is waiting or has failed."""
    from dccbench.cluster.status import read_status
    from dccbench.cluster.sweep_status import sweep_status
    from dccbench.records.formats import clock_text

    statuses = read_status(folder)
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
            status.state + (f" ({status.reason})" if status.state == "pending" else ""),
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
    if ended_early := [status for status in statuses if status.reason and status.state != "pending"]:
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
    from dccbench.cluster import scheduler
    from dccbench.records.folder import check_output_folder

    check_output_folder(folder)
    job_ids = scheduler.cancel(folder)
    print(
        f"Cancelled {len(job_ids)} job(s): {', '.join(job_ids)}."
        if job_ids
        else f"{folder} has no jobs in the queue."
    )
