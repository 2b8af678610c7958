"""Import torch once, for every check to inherit. That it cannot be imported is a finding too."""

from contextlib import suppress
from functools import partial

from dccbench.doctor.isolation import isolated
from dccbench.errors import one_line
from dccbench.records.doctor import CheckResult, Diagnosis
from dccbench.runtime.processes import leaving_cuda_alone
from dccbench.spec.request import DoctorRequest


def diagnose(request: DoctorRequest) -> Diagnosis:
    try:
        _import_checks()
    except Exception as error:
        fix = "Install dccbench again in a fresh environment, with a torch and a torchvision that match."
        return Diagnosis(
            findings=(CheckResult(check="torch", state="failed", detail=one_line(error), fix=fix),)
        )
    from dccbench.doctor.examination import examine

    return examine(request)


def assist(request: DoctorRequest) -> None:
    """A job's other ranks take part in the check of the ranks, which the first one reports."""
    with suppress(Exception):
        _import_checks()
        from dccbench.doctor.basics import RANKS_LIMIT_S, check_job_ranks

        isolated(partial(check_job_ranks, request.device or "cpu"), RANKS_LIMIT_S)


def _import_checks() -> None:
    with leaving_cuda_alone():
        import dccbench.doctor.examination  # noqa: F401
