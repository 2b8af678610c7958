"""One step: accumulation, clipping, decay, precision, and what the GPU path needs that a CPU can show."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from dccbench.data.batches import TrainingBatches
from dccbench.data.dataset import open_dataset
from dccbench.data.fingerprint import BatchFingerprint
from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.runtime import hardware
from dccbench.runtime.ranks import Ranks, refuse_shared_gpus
from dccbench.spec.suite import load_suite
from dccbench.training.history import History
from dccbench.training.optimiser import Optimiser
from dccbench.training.step import CPU_ACTIVATION_BYTES, Stepper, cpu_micro_batch
from tests.support import TINY, results, succeed
from tests.training.test_recipes import RECIPE, WITH_RECIPE

CPU = torch.device("cpu")


def budget(*settings, batch_size=10):
    return load_suite(str(TINY), settings=settings).budget.changed({"batch_size": batch_size}, "test")


def nano(name="dccnet_nano", **arguments):
    torch.manual_seed(0)
    return create_model(name, img_size=8, num_classes=10, **arguments)


def batch():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(10, 3, 8, 8, generator=generator), torch.randn(10, 10, generator=generator).softmax(1)


def stepped(model, *settings, precision="fp32", micro_batch=10):
    """Return the loss, and the gradients as the optimiser saw them."""
    stepper = Stepper(
        model, budget(*settings), precision, Ranks(CPU), micro_batch=micro_batch, compiled=False
    )
    loss, _ = stepper(*batch(), lr=1e-3)
    return loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_a_step_is_clipped_adamw_on_the_mean_loss():
    ours, plain = nano(), nano()
    loss, _ = stepped(ours, "clip_norm=0.01", "adam_eps=1e-4")

    inputs, targets = batch()
    expected = -(plain(inputs).log_softmax(1) * targets).sum(1).mean()
    expected.backward()
    assert nn.utils.clip_grad_norm_(plain.parameters(), 0.01) > 0.01
    for name, parameter in plain.named_parameters():
        decay = 0 if parameter.ndim == 1 or name == "pos_embed" else 0.05
        torch.optim.AdamW([parameter], lr=1e-3, eps=1e-4, weight_decay=decay).step()
    torch.testing.assert_close(loss, expected.detach())
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["dccnet_nano", "gfnet_nano", "deit_nano"])
def test_the_no_decay_list(name):
    model = nano(name)
    model.complex_bias = nn.Parameter(torch.zeros(4, 2))
    decayed, undecayed = Optimiser(model, budget()).inner.param_groups
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    assert (decayed["weight_decay"], undecayed["weight_decay"]) == (0.05, 0)
    exempt = {
        name for name in names.values() if "norm" in name or name.endswith(("bias", "pos_embed", "cls_token"))
    }
    assert {names[id(parameter)] for parameter in undecayed["params"]} == exempt
    assert {names[id(parameter)] for parameter in decayed["params"]} == set(names.values()) - exempt


@pytest.mark.parametrize("micro_batch", [1, 3, 5])
def test_accumulating_gives_the_whole_batchs_gradient(micro_batch):
    torch.testing.assert_close(stepped(nano(), micro_batch=micro_batch), stepped(nano()))


def wrapped_by_the_compiler():
    error = RuntimeError("backend='inductor' raised")
    error.__cause__ = torch.OutOfMemoryError()
    return error


def holding_three_images(make_error):
    def watch(module, inputs, output):
        # In the backward pass, after some gradients have been written.
        def check(gradient):
            if len(gradient) > 3:
                raise make_error()

        output.register_hook(check)

    model = nano()
    model.patch_embed.register_forward_hook(watch)
    return model


@pytest.mark.parametrize(
    "make_error",
    [
        torch.OutOfMemoryError,
        wrapped_by_the_compiler,
        lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        lambda: RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        lambda: RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        lambda: RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_running_out_of_memory_halves_the_batch_and_redoes_the_step(caplog, make_error):
    torch.testing.assert_close(stepped(holding_three_images(make_error)), stepped(nano()))
    assert "3 images at a time" in caplog.text


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="illegal memory"):
        stepped(holding_three_images(lambda: RuntimeError("an illegal memory access was encountered")))


def test_a_micro_batch_that_was_found_is_restored_and_one_that_was_given_is_not():
    def stepper(model, micro_batch):
        return Stepper(model, budget(), "fp32", Ranks(CPU), micro_batch=micro_batch, compiled=False)

    restored = []
    for earlier in (stepper(holding_three_images(torch.OutOfMemoryError), 10), stepper(nano(), 2)):
        earlier(*batch(), lr=1e-3)
        later = stepper(nano(), 10)
        later.load_state_dict(earlier.state_dict())
        restored.append(later.micro_batch)
    assert restored == [3, 10]


@pytest.fixture
def no_compiler(monkeypatch):
    def fail(*inputs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda function, **options: fail)


def test_compilation_that_was_only_a_default_falls_back_with_one_warning(no_compiler, caplog):
    stepper = Stepper(nano(), budget(), "fp32", Ranks(CPU), micro_batch=10, compiled="if it works")
    first, _ = (stepper(*batch(), lr=1e-3) for _ in range(2))

    assert first.loss == stepped(nano())[0]
    assert not stepper.is_compiled
    (warning,) = caplog.messages
    assert "without torch.compile" in warning
    assert "C compiler" in warning


def test_compilation_that_was_asked_for_fails_and_a_models_own_fault_is_not_blamed_on_it(no_compiler):
    for model, error, words in (
        (nano(), InputError, "C compiler.*--no-compile"),
        (holding_three_images(lambda: ValueError("its own")), ValueError, "^its own$"),
    ):
        with pytest.raises(error, match=words):
            Stepper(model, budget(), "fp32", Ranks(CPU), micro_batch=10, compiled=True)(*batch(), lr=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("clip_norm", [0, 0.01])
def test_the_gradients_norm_is_that_before_clipping_and_without_the_loss_scale(precision, clip_norm):
    settings = budget(f"clip_norm={clip_norm}")
    stepper = Stepper(nano(), settings, precision, Ranks(CPU), micro_batch=4, compiled=False)
    expected = stepped(nano(), "clip_norm=0")[1].norm()
    assert float(stepper(*batch(), lr=1e-3).grad_norm) == pytest.approx(float(expected), rel=0.01)


def test_gradients_in_any_memory_layout_are_added_up_across_ranks():
    class TwoAlike(Ranks):
        def add_up(self, tensor):
            return tensor.mul_(2)

    model = nano().to(memory_format=torch.channels_last)
    Stepper(model, budget("clip_norm=0"), "fp32", TwoAlike(CPU, 0, 2), micro_batch=10, compiled=False)(
        *batch(), lr=1e-3
    )

    assert not model.patch_embed.proj.weight.grad.is_contiguous()
    summed = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(summed, 2 * stepped(nano(), "clip_norm=0")[1])


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    def ranks_on(*gpus):
        """Each rank's flags are gathered first, and then merged as the collective would."""
        sent = []
        monkeypatch.setattr(Ranks, "largest", lambda self, flags: sent.append(flags) or range(len(gpus)))
        for rank, gpu in enumerate(gpus):
            refuse_shared_gpus(Ranks(CPU, rank, len(gpus)), gpu)
        monkeypatch.setattr(Ranks, "largest", lambda self, flags: np.max(sent, axis=0).tolist())
        refuse_shared_gpus(Ranks(CPU, 0, len(gpus)), gpus[0])

    ranks_on("a", "b", "c")
    with pytest.raises(InputError, match="3 ranks share 2 GPU"):
        ranks_on("a", "b", "a")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cudnn, "benchmark", False),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_fp32_turns_tf32_off_on_a_gpu_and_only_for_the_run(owner, name, value):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul

    def flags():
        parts = (matmul, cudnn.conv, cudnn.rnn, torch.backends.mkldnn.matmul)
        return [getattr(owner, name), cudnn.benchmark, *(part.fp32_precision for part in parts)]

    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        before = flags()
        with hardware.gpu_arithmetic("fp32", torch.device("cuda")):
            assert (matmul.allow_tf32, cudnn.allow_tf32, cudnn.conv.fp32_precision) == (False, False, "ieee")
        assert flags() == before
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = False, True
        setattr(owner, name, usual)


def test_a_cpu_accumulates_a_batch_that_would_not_fit():
    images = cpu_micro_batch(create_model("dccnet_ti"), 224)
    # A block keeps its MLP's two hidden activations, and well under 30 tensors of the tokens' size.
    token_bytes = 196 * 256 * 4
    assert 12 * 8 * token_bytes < CPU_ACTIVATION_BYTES / images < 12 * 30 * token_bytes


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gives_nearly_the_same_clipped_gradient(precision):
    (loss, gradient), (exact_loss, exact) = (
        stepped(nano(), "clip_norm=0.1", precision=precision),
        stepped(nano(), "clip_norm=0.1"),
    )
    assert abs(loss - exact_loss) < 0.01
    assert 0 < (gradient - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_a_gpus_default_precision(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.choose_precision("auto", torch.device("cuda")) == expected
    assert hardware.choose_precision("fp32", torch.device("cuda")) == "fp32"
    if expected == "fp16":
        with pytest.raises(InputError, match="lacks"):
            hardware.choose_precision("bf16", torch.device("cuda"))


@pytest.mark.parametrize(("launcher", "cores"), [("TORCHELASTIC_RUN_ID", 4), ("SUBMITIT_EXECUTOR", 8)])
def test_torchruns_ranks_share_a_tasks_cores_and_sruns_do_not(monkeypatch, launcher, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    for name, value in ((launcher, "x"), ("SLURM_CPUS_PER_TASK", "8"), ("LOCAL_WORLD_SIZE", "2")):
        monkeypatch.setenv(name, value)
    assert hardware.own_cores() == cores


def test_a_gpu_older_than_the_torch_build_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_70", "sm_90"])
    assert hardware.choose_device(None) == "cuda"
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    with pytest.raises(InputError, match=r"compute capability 7\.0"):
        hardware.choose_device(None)


@pytest.mark.parametrize(
    ("flags", "expected"), [("avx2 f16c", "fp32"), ("avx2 avx512_bf16", "bf16"), ("amx_bf16", "bf16")]
)
def test_a_cpus_default_precision(monkeypatch, flags, expected):
    monkeypatch.setattr(hardware, "_cpu_fact", lambda key: flags)
    assert hardware.choose_precision("auto", CPU) == expected


@pytest.mark.parametrize("name", ["dccnet_nano", "deit_nano"])
def test_no_value_is_read_back_from_the_device_in_a_step(name, monkeypatch):
    """Meta tensors hold no values, so anything that would wait for a GPU raises on them."""
    meta, settings = torch.device("meta"), budget(*RECIPE, batch_size=200)
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None
    )
    monkeypatch.setattr(
        "dccbench.training.step.autocast", lambda precision, device: torch.autocast("cpu", enabled=False)
    )
    monkeypatch.setattr(
        torch.amp, "GradScaler", lambda device, enabled: torch.GradScaler("cpu", enabled=False)
    )
    batches = TrainingBatches(open_dataset("digits").train, 10, settings, 0, meta, 0)
    on_step = BatchFingerprint("", np.arange(200), 8, Ranks(meta)).add_pixels
    stepper = Stepper(
        nano(name).to(meta), settings, "fp32", Ranks(meta), micro_batch=100, compiled=False, on_step=on_step
    )
    history = History(SimpleNamespace(steps=9, steps_per_epoch=3), meta, eval_every=1)

    for drawn in batches.at_steps(range(4), np.arange(200)):
        history.add(stepper(drawn.inputs, drawn.targets, 1e-3))

    with pytest.raises(RuntimeError, match="meta"):
        history.read_loss()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dccnet_nano", "gfnet_nano", "deit_nano"])
def test_the_loss_compiles_to_one_graph_under_autocast(name):
    stepper = Stepper(nano(name, depth=1), budget(), "bf16", Ranks(CPU), micro_batch=10, compiled=False)
    torch.compiler.reset()
    whole = torch.compile(stepper._share_of_loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(whole(*batch()), stepper._share_of_loss(*batch()))


@pytest.mark.slow
def test_a_compiled_run_follows_the_eager_one(tmp_path):
    (tmp_path / "net.toml").write_text(
        'architecture = "dccnet"\narguments = { depth = 1, embed_dim = 32, patch_size = 4 }'
    )
    for flag in ("--compile", "--no-compile"):
        succeed("run", TINY, "--models", tmp_path / "net.toml", "--out", tmp_path / flag, flag, *WITH_RECIPE)

    (compiled,), (eager,) = results(tmp_path / "--compile"), results(tmp_path / "--no-compile")
    assert [result["launches"][0]["compiled"] for result in (compiled, eager)] == [True, False]
    assert compiled["train_loss"] == pytest.approx(eager["train_loss"], rel=1e-4)
