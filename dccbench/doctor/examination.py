"""The checks in their order, each in a process of its own. This process computes nothing with torch."""

import logging
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from dccbench.doctor import basics, estimate
from dccbench.doctor.isolation import CheckError, isolated
from dccbench.kernels.choice import BACKEND_VARIABLE, Backend
from dccbench.records.doctor import (
    CheckResult,
    Diagnosis,
    Estimate,
    GpuVerdict,
    Machine,
    PathTrial,
    StepPath,
    TritonCase,
    TritonTrial,
)
from dccbench.runtime import hardware
from dccbench.spec.budget import Precision
from dccbench.spec.request import DoctorRequest
from dccbench.spec.suite import Suite
from dccbench.study.stages import arm_text
from dccbench.training.backends import triton_obstacle
from dccbench.training.fast_paths import config_with
from dccbench.training.twins import Compared, StepConfig, TwinBench

T = TypeVar("T")

LIMIT_S = 300
# A check of Triton compiles two models, and that of a suite tries each of its own.
LONG_LIMIT_S = 600
# CIFAR-100's and ImageNet's.
USUAL_SIDES = [8, 14]
DISK_WITHOUT_A_SUITE = basics.GIB

_TORCH_FIX = "Install the build of torch that suits the GPU and its driver, which nvidia-smi shows."
_COMPILER_FIX = "Install gcc, g++ and Python's headers, or set CC and CXX. A job can load them in its setup."
_RANKS_FIX = "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that the nodes share."
_LOCAL_RANKS_FIX = "Train with one rank. On GPUs, NCCL_DEBUG=INFO under torchrun shows the cause."
_DATA_FIX = "Put the data where this machine can read it. `dccbench data check PATH` has no time limit."

log = logging.getLogger(__name__)


def examine(request: DoctorRequest) -> Diagnosis:
    return _Examination(request).run()


class _Examination:
    def __init__(self, request: DoctorRequest) -> None:
        self._request, self._suite = request, request.suite
        self._findings: list[CheckResult] = []
        self._found_wrong: set[str] = set()
        self._device = torch.device("cpu")
        self._cores = (request.suite and request.suite.cpu_threads) or hardware.own_cores()

    def run(self) -> Diagnosis:
        request, verdict, estimated = self._request, None, None
        found = self._check("torch", partial(basics.check_torch, request.device), _TORCH_FIX, _describe_torch)
        if found:
            machine, gpus = found
            self._device = torch.device(machine.device)
            self._check_ranks(machine, gpus)
            compiler = self._check("compiler", partial(basics.check_compilers, machine.device), _COMPILER_FIX)
            data = self._check_data()
            verdict = self._store(machine, self._check_fast_paths(has_compiler=bool(compiler)))
            if self._suite:
                data = data or estimate.assumed_data(self._suite)
                call = partial(estimate.check_suite, request, data, machine.device)
                self._check("suite", call, "Mend it: `run` would refuse it too.", limit_s=LONG_LIMIT_S)
                estimated = self._estimate(self._suite, data, verdict)
        else:
            self._skip("ranks, compiler, data and fast paths", "they need a torch that works")
        fix = "Choose an --out that can be written to, on a file system with locks."
        self._check("locks", partial(basics.check_locks, request.out), fix)
        needed = (estimated and estimated.disk_bytes) or DISK_WITHOUT_A_SUITE
        self._check("disk", partial(basics.check_disk, request.out, needed), "Make room, or change --out.")
        return Diagnosis(
            host=socket.gethostname(), findings=tuple(self._findings), verdict=verdict, estimate=estimated
        )

    def _check(
        self,
        name: str,
        call: Callable[[], T],
        fix: str,
        describe: Callable[[T], str] | None = str,
        limit_s: int = LIMIT_S,
    ) -> T | None:
        """Return the call's value, or None if it failed. With no `describe`, only a failure is a finding."""

        def as_a_run_would() -> T:
            torch.set_num_threads(self._cores)
            return call()

        if describe:
            log.info("Checking %s", name)
        try:
            value = isolated(as_a_run_would, limit_s)
        except CheckError as error:
            self._found_wrong |= {name} if error.found_wrong else set()
            self._findings.append(
                CheckResult(check=name, state="failed", detail=error.cause, fix=error.fix or fix)
            )
            return None
        if describe:
            speedup = value.speedup if isinstance(value, Compared) else None
            self._findings.append(
                CheckResult(check=name, state="passed", detail=describe(value), speedup=speedup)
            )
        return value

    def _skip(self, name: str, reason: str) -> None:
        self._findings.append(CheckResult(check=name, state="skipped", detail=reason))

    def _check_ranks(self, machine: Machine, gpus: int) -> None:
        job_ranks = self._request.job_ranks
        if (job_ranks or gpus) == 1:
            self._skip("ranks", "the profile has one rank" if job_ranks else "there is one GPU")
        elif job_ranks:
            self._check("ranks", partial(basics.check_job_ranks, machine.device), _RANKS_FIX)
        else:
            self._check(
                "ranks", partial(basics.check_local_ranks, machine.device, gpus or 2), _LOCAL_RANKS_FIX
            )

    def _check_data(self) -> estimate.DataFacts | None:
        if not self._request.data:
            self._skip("data", "no --data was given")
            return None
        return self._check(
            "data",
            partial(estimate.check_data, self._request.data, self._suite, self._device),
            _DATA_FIX,
            lambda data: f"{data.name}: {data.train_images:,} training images in {data.classes:,} classes",
        )

    def _twins(
        self, name: str, obstacle: str | None, call: Callable[[], Compared], fix: str
    ) -> Compared | None:
        if obstacle:
            self._skip(name, obstacle)
            return None
        return self._check(name, call, fix)

    def _check_fast_paths(self, *, has_compiler: bool) -> list[TritonTrial | PathTrial]:
        device, bench = self._device, TwinBench(self._device)
        on_gpu, asked = device.type == "cuda", self._suite.budget.precision if self._suite else "auto"

        def ask_the_device() -> tuple[Precision, Precision, str | None]:
            fastest = hardware.choose_precision("auto", device)
            return hardware.choose_precision(asked, device), fastest, triton_obstacle(device)

        if not (answer := self._check("precision", ask_the_device, _TORCH_FIX, None)):
            return []
        precision, fastest, no_triton = answer
        no_compiler = None if has_compiler else "it needs the compiler"
        plain = StepConfig(precision=precision)

        backends: tuple[Backend, ...] = ("fft", "matmul", "axes")
        for backend in backends:
            other = "matmul" if backend == "fft" else "fft"
            call = partial(bench.compare_backend, replace(plain, backend=backend), plain)
            self._twins(f"back end {backend}", None, call, f"Set {BACKEND_VARIABLE}={other}.")
        trials: list[TritonTrial | PathTrial] = []
        trials += self._check_triton(precision, no_triton or (no_compiler if on_gpu else None))

        halves: dict[Precision, str | None] = {
            "bf16": None if "bf16" in (precision, fastest) else "this device has no bf16 units",
            "fp16": None if on_gpu or precision == "fp16" else "it is for GPUs",
        }
        for half, obstacle in halves.items():
            call = partial(bench.compare, StepConfig("auto", half), StepConfig("auto"))
            self._twins(half, obstacle, call, "Run with --set precision=fp32.")
        paths: dict[StepPath, str | None] = {
            "torch.compile": no_compiler,
            "CUDA graph": None if on_gpu else "it needs a GPU",
        }
        for path, obstacle in paths.items():
            call = partial(bench.compare, config_with([path], precision), config_with([], precision))
            compared = self._twins(
                path, obstacle, call, "Runs leave it out. Another torch release may be right."
            )
            if compared or path in self._found_wrong:
                trials.append(PathTrial(path=path, precision=precision, right=compared is not None))
        fix = "Install another build of torch, or train on another device."
        self._twins("augmentation", None, bench.compare_augmentation, fix)
        return trials

    def _check_triton(self, precision: Precision, obstacle: str | None) -> list[TritonTrial]:
        sides = None if obstacle else USUAL_SIDES
        if sides and self._suite:
            sides = self._check("grids", partial(estimate.triton_sides, self._suite), "Mend the suite.", None)
        if not sides:
            self._skip("back end triton", obstacle or "the suite has no grid that is open to it")
            return []
        # Both are compiled, as in a run, and graphed, or a model this small would be timed by its launches.
        on_gpu, trials = self._device.type == "cuda", []
        # Off a GPU it is Triton's interpreter, whose bf16 arithmetic is wrong.
        default = StepConfig("auto", precision if on_gpu else "fp32", compiled=on_gpu, cuda_graph=on_gpu)
        for side in sides:
            compared = self._check(
                name := f"back end triton, {side}×{side}",
                partial(
                    TwinBench(self._device, (side, side)).compare_backend,
                    replace(default, backend="triton"),
                    default,
                ),
                "Do not force it. New studies leave it out, and another Triton release may be right.",
                limit_s=LONG_LIMIT_S,
            )
            case = TritonCase(precision=default.precision, grid=(side, side))
            speedup = compared.speedup if compared else None
            if compared or name in self._found_wrong:
                trials.append(TritonTrial(case=case, right=compared is not None, speedup=speedup))
        return trials

    def _store(self, machine: Machine, trials: Sequence[TritonTrial | PathTrial]) -> GpuVerdict:
        verdict = GpuVerdict.of(machine).with_trials(trials)

        def write() -> str:
            machine.verdict_folder.mkdir(parents=True, exist_ok=True)
            verdict.write(machine.verdict_folder)
            return f"the verdict is in {machine.verdict_folder}"

        self._check("cache", write, "Set XDG_CACHE_HOME to a writable folder that jobs can read.")
        return verdict

    def _estimate(self, suite: Suite, data: estimate.DataFacts, verdict: GpuVerdict) -> Estimate:
        ranks, fix = self._request.job_ranks or 1, "Mend it, or leave it out of the suite."
        find_arms = partial(estimate.find_arms, suite, data.classes, verdict.machine.device)
        arms = self._check("models", find_arms, fix, None) or []
        timings: list[estimate.Timed] = []
        by_network: dict[str, estimate.Timed | None] = {}
        for arm in arms:
            if (key := estimate.network_key(arm)) not in by_network:
                log.info("Timing %s", arm_text(arm))
                call = partial(
                    estimate.time_model, arm, data.classes, ranks, self._device, verdict.use_triton
                )
                by_network[key] = self._check(f"model {arm_text(arm)}", call, fix, None)
            if timed := by_network[key]:
                timings.append(timed._replace(arm=arm))
        return estimate.add_up(suite, data, timings, None if self._device.type == "cuda" else self._cores)


def _describe_torch(found: tuple[Machine, int]) -> str:
    machine, _ = found
    return f"{machine.name}, with " + ", ".join(
        f"{name} {value}" for name, value in machine.libraries.items()
    )
