"""What a job takes from the submitting shell's variables.

The profile alone says what a job asks for and how it starts. The shell may only fill in where the job
goes and who pays for it, when the profile leaves that open.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from dccbench.spec.cluster import Profile
from dccbench.spec.files import validate

# Each of these sets options of one of SLURM's commands, of submitit, or of the ranks' rendezvous.
STEERING_PREFIXES = (
    *("SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "SINFO_"),
    *("SUBMITIT_", "MASTER_", "TORCHELASTIC_"),
)
# The rest of SLURM_* are srun's options, or describe an allocation that the shell is in.
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_JWT", "SLURM_SACK")
_PLACEMENT = ("account", "clusters", "constraint", "partition", "qos", "reservation", "wckey")

log = logging.getLogger(__name__)


def completed_by_shell(profile: Profile) -> Profile:
    """Move the variables that count into the profile, so that its script shows all that is asked."""
    values, used = profile.model_dump(), set()
    for option in _PLACEMENT:
        section = values if option in values else values["sbatch"]
        is_open = not (profile.cluster if option == "clusters" else section.get(option))
        if is_open and (value := os.environ.get(name := f"SBATCH_{option.upper()}")):
            section[option] = value
            used.add(name)
    if not profile.cluster and (cluster := os.environ.get("SLURM_CLUSTERS")):
        values["sbatch"].setdefault("clusters", cluster)
    if ignored := sorted(name for name in os.environ.keys() - used if name.startswith("SBATCH_")):
        log.info("Ignoring %s: the profile decides.", ", ".join(ignored))
    return validate(Profile, values, "the shell's SBATCH_ variables")


def clean_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_TO_REACH_SLURM) or not name.startswith(("SLURM_", *STEERING_PREFIXES))
    }


@contextmanager
def cleaned_for_submitit() -> Iterator[None]:
    """submitit gives sbatch this process's variables, and its own clean_env would drop SLURM_CONF."""
    hidden = {name: os.environ.pop(name) for name in os.environ.keys() - clean_environment().keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)
