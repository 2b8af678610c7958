"""Why a job left the queue, read from the end of its log."""

import re
from pathlib import Path

from dccbench.cluster.scheduler import LAUNCH_MARK, QueuedJob
from dccbench.records.formats import Failure
from dccbench.study.status import State

LOG_TAIL_BYTES = 20_000
# Newer versions put the time where slurmstepd's name was.
_SLURMS_OWN = re.compile(r"srun:|slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.]+\] error:")


def ended_job(failure: Failure | None, queued: QueuedJob | None, logs: list[Path]) -> tuple[State, str]:
    """Explain a job that has left the queue with its work unfinished."""
    text = _last_launch(logs[0]) if logs else ""
    # srun names the task that died first. The ranks that outlived it can only say that they lost it.
    died = re.search(r"srun: error: (\S+): tasks? ([\d,-]+): (?!Exited with|Terminated)(.+)", text)
    # SLURM 25.05 added "DUE to SIGNAL Terminated", in that spelling.
    ended = re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE TO (.+?))? \*\*\*", text, re.IGNORECASE)
    cause = (ended[1] or "SIGNAL").upper() if ended else ""
    state = queued.state if queued else None
    if state == "CANCELLED" or (state is None and cause.startswith("SIGNAL")):
        return "cancelled", "by scancel"
    if state == "OUT_OF_MEMORY" or re.search("oom[-_]kill", text):
        return "failed", "out of host memory. Raise memory_gb"
    if failure and not (died and failure.lost_a_rank):
        return "failed", failure.cause
    if state == "TIMEOUT" or cause == "TIME LIMIT":
        return "failed", "reached the time limit before it could requeue itself. Raise warning_seconds"
    if cause == "JOB REQUEUE":
        return "cancelled", "left the queue after it was requeued"
    if (cause and not state) or state in ("BOOT_FAIL", "DEADLINE", "NODE_FAIL", "PREEMPTED"):
        return "failed", f"ended by SLURM: {(state or cause).lower().replace('_', ' ')}"
    if died:
        return "failed", f"rank {died[2]} on {died[1]}: {died[3]}"
    if not logs and not state:
        return "cancelled", "left the queue with no log: cancelled, or the nodes cannot write to this folder"
    if not logs:
        return "failed", "ended with no log. The nodes must be able to write here"
    lines = [line for line in text.splitlines() if line.strip() and not _SLURMS_OWN.match(line)]
    return "failed", lines[-1].strip() if lines else "ended before Python began. Check the profile's setup"


def _last_launch(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").rpartition(LAUNCH_MARK)[2]
