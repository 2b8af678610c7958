"""`dccbench scaling`."""

import logging
import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dccbench.cli import options as o
from dccbench.cli.cluster import waiting_for_jobs
from dccbench.cli.console import command_line, print_grid
from dccbench.errors import InputError

if TYPE_CHECKING:
    from dccbench.records.scaling import Scaling
    from dccbench.scaling.request import SweepRequest

log = logging.getLogger(__name__)


class PrecisionName(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def scaling(
    out: Annotated[
        Path, Option(metavar="DIR", help="Where scaling.csv, tables/ and figures/ go.")
    ] = o.DEFAULT_OUT,
    quick: Annotated[bool, Option("--quick", help="Stop at 3,136 tokens, with short time limits.")] = False,
    models: Annotated[
        str | None,
        Option(metavar="A,B", help="Also time these models' mixers: bundled names or model files."),
    ] = None,
    only: Annotated[
        bool, Option("--only", help="Time only --models and fused attention, without the paper's mixers.")
    ] = False,
    device: o.Device = None,
    precision: Annotated[
        PrecisionName | None,
        Option(help="By default, fp32 on a CPU, and on a GPU the one that training picks."),
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, max=10**6, metavar="N", help="By default, 1 on a CPU and 8 on a GPU.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, metavar="N", help="CPU threads.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Leave out larger sizes.")] = None,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For the three timed passes that each point needs.")
    ] = None,
    memory_limit: Annotated[
        int | None, Option(min=1, metavar="MIB", help="On a CPU. By default, half of what is free.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="PROFILE", help="Run as a SLURM job: a bundled profile, or a TOML file.")
    ] = None,
    slurm: o.Slurm = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the job's script; queue nothing.")] = False,
    wait: Annotated[bool, Option("--wait", help="Stay until the job ends, then print the findings.")] = False,
) -> None:
    """Measure time, memory and MACs against the token count, for DCC, attention and any other mixer."""
    from dccbench.records.provenance import current_code
    from dccbench.scaling.request import SweepRequest, read_models

    if cluster is None and (slurm or dry_run or wait):
        raise InputError("--slurm, --dry-run and --wait are for a SLURM job. Add --cluster PROFILE.")
    request = SweepRequest(
        out=out.resolve(),
        command=tuple(command_line()),
        code=current_code(),
        quick=quick,
        device=o.device_type(device),
        precision=precision.value if precision else None,
        batch=batch,
        threads=threads,
        max_tokens=max_tokens,
        time_limit_s=time_limit,
        memory_limit_mib=memory_limit,
        models=() if models is None else read_models(models),
        only=only,
    )
    request.check()
    if cluster is None:
        _print_sweep(_measure_here(request), out)
    elif record := _submit(request, cluster, slurm or [], dry_run=dry_run, wait=wait):
        _print_sweep(record, out)


def _measure_here(request: "SweepRequest") -> "Scaling":
    from dccbench.report.scaling.findings import write_scaling
    from dccbench.report.scaling.words import point_text
    from dccbench.scaling.launch import launch_sweep

    try:
        return launch_sweep(request, point_text, write_scaling)
    except KeyboardInterrupt:
        log.info("To go on, launch the same command again:\n  %s", shlex.join(request.command))
        raise


def _submit(
    request: "SweepRequest", cluster: str, settings: list[str], *, dry_run: bool, wait: bool
) -> "Scaling | None":
    """Return the sweep if it was waited for."""
    from dccbench.cluster.sweep import submit_sweep
    from dccbench.records.scaling import Scaling
    from dccbench.spec.cluster import load_profile

    submitted = submit_sweep(request, load_profile(cluster, settings), cluster, dry_run=dry_run)
    if dry_run:
        print(submitted.script, "Nothing was queued.", sep="\n")
        return None
    queued = "The sweep is queued" if submitted.is_new else "A sweep is already in the queue"
    print(f"{queued} as job {submitted.job_id}.")
    if not wait:
        print(f"Follow it with `dccbench status {shlex.quote(str(request.out))}`.")
        return None
    with waiting_for_jobs(request.out):
        if unfinished := submitted.wait():
            log.info("%s", unfinished)
            raise typer.Exit(1)
    return Scaling.read(request.out)


def _print_sweep(record: "Scaling", out: Path) -> None:
    from dccbench.report.scaling.findings import CSV_NAME, scaling_findings
    from dccbench.report.scaling.tables import forward_times_tables
    from dccbench.report.words import printable

    for table in forward_times_tables(record):
        headings = [column.heading for column in table.columns]
        print(table.title)
        print_grid(headings, table.cells(), headings[:1])
        print()
    print(*map(printable, scaling_findings(record)), "", sep="\n")
    print(f"Sweep:  {out / CSV_NAME} and {out / record.FILE_NAME}")
    print(f"Tables: {out / 'tables'} (scaling*, as .csv, .md and .tex)")
    if any((out / "figures").glob("scaling*")):
        print(f"Plots:  {out / 'figures'} (scaling*, as .png and .pdf)")
