"""What differs, besides the seed, among runs that share a mean or a comparison."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from safetensors import SafetensorError, safe_open

from dccbench.records.folder import WEIGHTS, StoredRun
from dccbench.records.formats import Code, Hardware, Launch
from dccbench.spec.run import PretrainedSpec

Conditions = Mapping[str, object]

# The conditions whose values only a hash tells apart.
_HASHED = ("dccbench", "published weights")


def hardware_text(hardware: Hardware) -> str:
    threads = f", {hardware.threads} thread{'s' * (hardware.threads > 1)}" if hardware.device == "cpu" else ""
    return hardware.name + threads + (f", {hardware.ranks} ranks" if hardware.ranks > 1 else "")


def differences(conditions: Iterable[Conditions], *, hashes: bool = True) -> str:
    """Name each condition that has several values. One that a record does not hold cannot differ."""
    seen: dict[str, set[str]] = defaultdict(set)
    for each in conditions:
        for name, value in each.items():
            seen[name].add(str(value))
    # Shorter first, which puts numbers in order.
    several = {name: sorted(sorted(values), key=len) for name, values in seen.items() if len(values) > 1}
    return ", ".join(
        f"{len(values)} versions of {name}"
        if name.endswith(_HASHED) and not hashes
        else f"{name} {' and '.join(values)}"
        for name, values in several.items()
    )


def software(code: Code, libraries: Mapping[str, str]) -> Conditions:
    # Not the commit, which also changes with the docs.
    return {"dccbench": f"{code.version} (source {code.source_sha256[:8]})", **libraries}


def training_conditions(runs: Sequence[StoredRun]) -> Iterator[Conditions]:
    """For one model's runs. Splitting a batch changes the result only where batch norm sees the parts."""
    batch_norm = any(map(_has_batch_norm, runs))
    for run in runs:
        if isinstance(init := run.spec.init, PretrainedSpec):
            yield {f"{run.spec.model.name}'s published weights": f"{init.name} ({init.sha256[:8]})"}
        for launch in _launches_that_trained(run):
            yield software(launch.code, launch.libraries)
            if batch_norm:
                ranks = launch.hardware.ranks
                share = math.ceil(run.spec.budget.batch_size / ranks)
                # A rank cuts its share into equal parts, so two limits can give the same parts.
                images = math.ceil(share / math.ceil(share / launch.micro_batch))
                yield {"batch norm's micro-batch": images, "batch norm's ranks": ranks}


def _launches_that_trained(run: StoredRun) -> list[Launch]:
    launches = run.result.launches if run.result else ()
    ends = [*(launch.first_step for launch in launches[1:]), run.spec.steps]
    return [launch for launch, end in zip(launches, ends, strict=False) if launch.first_step < end]


def _has_batch_norm(run: StoredRun) -> bool:
    """The first release did not record it, but its weights hold the running statistics."""
    if run.result and run.result.batch_norm is not None:
        return run.result.batch_norm
    try:
        with safe_open(run.folder / WEIGHTS, "numpy") as weights:
            return any(name.endswith("running_var") for name in weights.keys())  # noqa: SIM118
    except (OSError, SafetensorError):  # tables need no weights
        return False
