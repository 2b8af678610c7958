"""Check a GPU's fast paths against their plain twins when a run first needs them, and keep the verdict."""

import gc
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch

from dccbench.errors import DisagreementError, one_line
from dccbench.records import lock
from dccbench.records.doctor import GpuVerdict, Machine, PathTrial, StepPath, TritonCase, TritonTrial
from dccbench.records.folder import LOCK
from dccbench.records.provenance import source_sha256
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks
from dccbench.runtime.state import isolated_torch_state
from dccbench.spec.budget import Precision
from dccbench.spec.files import digest
from dccbench.training.twins import Compared, StepConfig, TwinBench

MOST_DEATHS = 2

log = logging.getLogger(__name__)


def this_machine(device: torch.device) -> Machine:
    return Machine(
        device="cuda" if device.type == "cuda" else "cpu",
        name=hardware.describe_hardware(Ranks(device)).name,
        libraries={"torch": str(torch.__version__)} | hardware.gpu_libraries(device),
        kernels_sha256=source_sha256("kernels"),
    )


def config_with(paths: Collection[StepPath], precision: Precision) -> StepConfig:
    return StepConfig("auto", precision, compiled="torch.compile" in paths, cuda_graph="CUDA graph" in paths)


def checked_verdict(
    device: torch.device, precision: Precision, paths: Collection[StepPath], cases: Collection[TritonCase]
) -> GpuVerdict:
    """Return the machine's verdict, with a trial of each of these that it lacked. Other runs wait for it."""
    machine = this_machine(device)
    verdict = GpuVerdict.of(machine)
    judged = {trial.key for trial in verdict.trials}
    if device.type != "cuda" or judged >= {*cases, *((path, precision) for path in paths)}:
        return verdict
    try:
        machine.verdict_folder.mkdir(parents=True, exist_ok=True)
        with lock.hold(machine.verdict_folder / LOCK, wait=True), isolated_torch_state():
            verdict, bench = GpuVerdict.of(machine), TwinBench(device, depth=1)
            for path in paths:
                twins = partial(bench.compare, config_with([path], precision), config_with([], precision))
                verdict = _with_trial(verdict, PathTrial(path=path, precision=precision, right=False), twins)
            # Without a graph, a model this small would be timed by its launches.
            default = config_with({*paths, "CUDA graph"} - verdict.wrong_paths(precision), precision)
            for case in cases:
                on_grid, triton = replace(bench, grid=case.grid), replace(default, backend="triton")
                twins = partial(on_grid.compare_backend, triton, default)
                verdict = _with_trial(verdict, TritonTrial(case=case, right=False), twins)
    except OSError as error:
        log.warning(
            "Cannot keep a verdict on this GPU's fast paths (%s). Set XDG_CACHE_HOME.", one_line(error)
        )
    finally:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return verdict


def _with_trial(
    verdict: GpuVerdict, wrong: PathTrial | TritonTrial, compare: Callable[[], Compared]
) -> GpuVerdict:
    """Return the stored verdict, with this trial if it could be made. Call this under the verdict's lock."""
    if wrong.key in {trial.key for trial in verdict.trials}:
        return verdict
    folder, trial = verdict.machine.verdict_folder, wrong
    # A mark for each check that never came back. One may be a pre-emption, but two are the path's doing.
    unfinished = folder / f"unfinished-{digest(wrong.model_dump())[:12]}"
    deaths = len(unfinished.read_bytes()) if unfinished.exists() else 0
    if deaths < MOST_DEATHS:
        log.info("  checking %s on this GPU, once", wrong)
        unfinished.write_bytes(b"." * (deaths + 1))
        try:
            trial = wrong.model_copy(update={"right": True, "speedup": compare().speedup})
        except DisagreementError as error:
            log.warning("%s.", error)
        except Exception as error:
            torch.cuda.synchronize()  # raises if a kernel has broken the context
            # Such as a missing compiler, or too little memory, which say nothing of its values.
            log.info("  it could not be checked (%s)", one_line(error))
            unfinished.unlink()
            return verdict
    if not trial.right:
        log.warning("Leaving out %s here, until `dccbench doctor` finds it right.", wrong)
    judged = verdict.with_trials([trial])
    judged.write(folder)
    unfinished.unlink()
    return judged
