"""From `doctor`'s verdict to a run's back end. Matrix products stand in for the Triton kernels."""

import shutil

import pytest
import torch

from dccbench.doctor.examination import _Examination
from dccbench.kernels import choice, fused
from dccbench.kernels.matmul import MatmulFilter
from dccbench.models import GlobalFilter
from dccbench.records.doctor import Diagnosis, GpuVerdict, StudyBackends, TritonCase, TritonTrial
from dccbench.spec.request import DoctorRequest
from dccbench.training import backends, fast_paths
from dccbench.training.step import Stepper
from tests.support import FIXTURES, TINY, cli, results, succeed

CPU = torch.device("cpu")
TINYS = TritonCase(precision="fp32", grid=(2, 2))


@pytest.fixture(autouse=True)
def _stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(choice.BACKEND_VARIABLE, raising=False)
    monkeypatch.setattr(fused, "obstacle", lambda device, dtype, grid: None)
    monkeypatch.setitem(choice._FILTERS, "triton", MatmulFilter)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    yield
    torch.set_num_threads(threads)


def store(speedup, right=True):
    machine = fast_paths.this_machine(CPU)
    machine.verdict_folder.mkdir(parents=True, exist_ok=True)
    trial = TritonTrial(case=TINYS, right=right, speedup=speedup)
    GpuVerdict(machine=machine, triton=(trial,)).write(machine.verdict_folder)


def arguments(out, seed, *flags):
    short = ("--set", "steps=2", "--set", "batch_size=8")
    return ("run", TINY, *short, "--out", out, "--seeds", seed, *flags)


def used(out):
    return [name for each in results(out) for launch in each["launches"] for name in launch["backends"]]


@pytest.mark.slow
def test_a_study_keeps_triton_and_a_new_budget_follows_the_new_verdict(tmp_path, monkeypatch):
    store(speedup=1.5)
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "__call__", lambda *_: 1 / 0)
        assert cli(*arguments(tmp_path, 0)).code == 1
    store(speedup=0.9)

    succeed(*arguments(tmp_path, "0,1"))
    assert used(tmp_path) == ["triton", "triton"]
    succeed(*arguments(tmp_path, 0, "--set", "lr=1e-3"))
    assert sorted(used(tmp_path)) == ["axes", "triton", "triton"]


@pytest.mark.slow
def test_a_study_that_began_without_triton_stays_without(tmp_path):
    succeed(*arguments(tmp_path, 0))
    store(speedup=1.5)
    succeed(*arguments(tmp_path, 1))
    shutil.rmtree(tmp_path / "studies")  # as an older release leaves a folder
    succeed(*arguments(tmp_path, 2))

    assert used(tmp_path) == ["axes"] * 3


@pytest.mark.slow
def test_a_first_model_with_no_filter_leaves_the_choice_to_the_next(tmp_path):
    store(speedup=1.5)
    succeed(*arguments(tmp_path, 0, "--models", "deit_nano,dccnet_nano"))

    assert used(tmp_path) == ["triton"]


@pytest.mark.slow
@pytest.mark.parametrize(("unfinished", "expected"), [("deit_nano", "triton"), ("gfnet_nano", "axes")])
def test_an_unfinished_run_rules_out_triton_only_if_it_has_a_filter(
    tmp_path, monkeypatch, unfinished, expected
):
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "__call__", lambda *_: 1 / 0)
        assert cli(*arguments(tmp_path, 0, "--models", unfinished)).code == 1
    shutil.rmtree(tmp_path / "studies")
    store(speedup=1.5)
    succeed(*arguments(tmp_path, 0, "--models", "dccnet_nano"))

    assert used(tmp_path) == [expected]


@pytest.mark.slow
def test_a_wider_grid_keeps_the_studys_choice(tmp_path):
    succeed(*arguments(tmp_path, 0, "--grid", "weight_decay=0.0,0.1"))
    store(speedup=1.5)
    succeed(*arguments(tmp_path, 0, "--grid", "weight_decay=0.0,0.1,0.2"))

    assert used(tmp_path) == ["axes"] * 3


@pytest.mark.slow
def test_a_kernel_that_fails_or_was_found_wrong_costs_no_run(tmp_path, monkeypatch):
    class Uncompilable(MatmulFilter):
        def forward(self, x, weight, gain):
            raise RuntimeError("Failed to find C compiler")

    store(speedup=1.5)
    with monkeypatch.context() as patch:
        patch.setitem(choice._FILTERS, "triton", Uncompilable)
        assert succeed(*arguments(tmp_path, 0)).err.count("Going on without Triton") == 1
    store(speedup=None, right=False)

    assert "has not been found right here" in succeed(*arguments(tmp_path, 1)).err
    assert used(tmp_path) == ["axes"] * 2


def test_the_verdict_yields_to_an_explicit_back_end_and_covers_only_its_cases(monkeypatch):
    def after(precision="fp32", grid=(2, 2), **options):
        layer = GlobalFilter(1, grid, **options)
        backends.use_triton(layer, precision, [TINYS])
        return layer.backend_for(torch.empty(0))

    assert after() == "triton"
    assert (after("bf16"), after(grid=(4, 4)), after(backend="fft")) == ("axes", "axes", "fft")
    monkeypatch.setenv(choice.BACKEND_VARIABLE, "matmul")
    assert after() == "matmul"


@pytest.mark.parametrize(
    ("owner", "name", "changed"),
    [(torch, "__version__", "0.1"), (fast_paths, "source_sha256", lambda package: "edited")],
)
def test_other_libraries_or_kernels_have_no_verdict(monkeypatch, owner, name, changed):
    store(speedup=1.5)
    assert GpuVerdict.of(fast_paths.this_machine(CPU)).use_triton == (TINYS,)
    monkeypatch.setattr(owner, name, changed)
    assert GpuVerdict.of(fast_paths.this_machine(CPU)).use_triton == ()


def test_a_wrong_kernel_loses_its_place_and_other_grids_keep_theirs(tmp_path, monkeypatch):
    class Conjugated(MatmulFilter):
        def forward(self, x, weight, gain):
            return super().forward(x, weight * torch.tensor([1, -1]), gain)

    def examine(suite):
        examination = _Examination(DoctorRequest.of(suite, out=tmp_path))
        examination._store(fast_paths.this_machine(CPU), examination._check_triton("fp32", None))
        return {each.case.grid: each.right for each in GpuVerdict.of(fast_paths.this_machine(CPU)).triton}

    store(speedup=1.5)
    assert examine("demo") == {(2, 2): True, (4, 4): True}
    monkeypatch.setitem(choice._FILTERS, "triton", Conjugated)
    assert examine("demo") == {(2, 2): True, (4, 4): False}
    assert GpuVerdict.of(fast_paths.this_machine(CPU)).use_triton == (TINYS,)


def test_the_first_version_of_each_record_opens():
    """Never edit the samples. Their Triton trials are made up."""
    samples = FIXTURES / "doctor-v1"
    imagenets = TritonCase(precision="bf16", grid=(14, 14))

    assert GpuVerdict.read(samples).use_triton == StudyBackends.read(samples).triton == (imagenets,)
    diagnosis = Diagnosis.read(samples)
    assert [finding.check for finding in diagnosis.failures] == ["compiler"]
    assert (diagnosis.estimate.unit, len(diagnosis.estimate.models)) == ("core-hours", 3)
