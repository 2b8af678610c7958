"""`dccbench doctor`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from dccbench.cli import options as o
from dccbench.cli.console import print_grid, print_json
from dccbench.errors import InputError

if TYPE_CHECKING:
    from dccbench.records.doctor import Diagnosis, Estimate


@o.with_run_flags("data", "out", "models", "seeds", "budget", "init")
def doctor(
    suite: Annotated[
        str | None, Argument(metavar="SUITE", help="A bundled suite or a TOML file, to check and estimate.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="PROFILE", help="Ask a compute node: a bundled profile, or a TOML file.")
    ] = None,
    slurm: o.Slurm = None,
    as_json: o.Json = False,
    **options: Any,
) -> None:
    """Check that a suite will run here, test the fast paths, and estimate its time and disk."""
    from dccbench.cluster.doctor import diagnose_node
    from dccbench.doctor.launch import diagnose
    from dccbench.spec.cluster import load_profile
    from dccbench.spec.request import DoctorRequest

    if slurm and cluster is None:
        raise InputError("--slurm is for a SLURM job. Add --cluster PROFILE.")
    request = DoctorRequest.of(suite, **options)
    if cluster is None:
        diagnosis = diagnose(request)
    else:
        diagnosis = diagnose_node(request, load_profile(cluster, slurm or []), cluster)
    if as_json:
        print_json(diagnosis.model_dump(mode="json"))
    else:
        _print_diagnosis(diagnosis)
    if diagnosis.failures:
        raise typer.Exit(1)


def _print_diagnosis(diagnosis: "Diagnosis") -> None:
    rows = [
        [each.check, each.state, f"{each.speedup:.2f}×" if each.speedup else "", each.detail]
        for each in diagnosis.findings
    ]
    print_grid(
        ["Check", "Result", "Speed", f"On {diagnosis.host}" if diagnosis.host else ""], rows, ["Speed"]
    )
    if verdict := diagnosis.verdict:
        print("\nA fast path's speed and its relative errors are against its plain twin, on a small DCCNet.")
        cases = [f"{case.grid[0]}×{case.grid[1]} in {case.precision}" for case in verdict.use_triton]
        print(
            f"New studies use Triton for {', '.join(cases)}." if cases else "New studies do not use Triton."
        )
    if diagnosis.estimate:
        _print_estimate(diagnosis.estimate)
    print()
    for failure in diagnosis.failures:
        print(f"Failed: {failure.check}: {failure.detail}\n  Fix: {failure.fix}")
    if not diagnosis.failures:
        print("No check failed.")


def _print_estimate(estimate: "Estimate") -> None:
    def totals(hours: float | None, disk_bytes: int | None) -> list[str]:
        return [_rough(hours), _rough(disk_bytes and disk_bytes / 2**30)]

    rows = [
        [each.model, _rough(each.images_per_second), *totals(each.hours, each.disk_bytes)]
        for each in estimate.models
    ]
    rows.append(["Total", "", *totals(estimate.hours, estimate.disk_bytes)])
    numeric = ["Images/s", estimate.unit[0].upper() + estimate.unit[1:], "Disk (GiB)"]
    print(f"\nEstimates for {estimate.suite}")
    print_grid(["Model", *numeric], rows, numeric)
    print("", *estimate.assumptions, sep="\n")


def _rough(value: float | None) -> str:
    """Two digits, which is all that a few steps can give."""
    return "" if value is None else f"{float(f'{value:.2g}'):,.12g}"
