"""One step: accumulation, clipping, decay, precision, and what the GPU path needs that a CPU can show."""

import logging
import sys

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
from dccbench.runtime.ranks import Ranks
from dccbench.spec.suite import load_suite
from dccbench.training.optimiser import make_optimiser
from dccbench.training.step import CPU_ACTIVATION_BYTES, Stepper, cpu_micro_batch
from tests.support import TINY, results, succeed

CPU = torch.device("cpu")


def budget(*settings):
    return load_suite(str(TINY), settings=["batch_size=10", *settings]).budget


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
    loss = stepper(*batch(), lr=1e-3)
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
    decayed, undecayed = make_optimiser(model, budget()).param_groups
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


def test_running_out_of_memory_halves_the_batch_and_redoes_the_step(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dccbench"), "propagate", True)
    model = nano()

    def hold_three_images(module, inputs, output):
        # In the backward pass, after some gradients have been written.
        def check(gradient):
            if len(gradient) > 3:
                raise torch.OutOfMemoryError

        output.register_hook(check)

    model.patch_embed.register_forward_hook(hold_three_images)
    torch.testing.assert_close(stepped(model), stepped(nano()))
    assert "3 images at a time" in caplog.text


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
    meta, settings = torch.device("meta"), budget("batch_size=200")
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
    stepper = Stepper(nano(name).to(meta), settings, "fp32", Ranks(meta), micro_batch=100, compiled=False)
    fingerprint = BatchFingerprint("", 0, np.arange(200), 8, meta)

    for drawn in batches.at_steps(range(4), np.arange(200)):
        fingerprint.add(drawn)
        loss = stepper(drawn.inputs, drawn.targets, 1e-3)

    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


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
        succeed("run", TINY, "--models", tmp_path / "net.toml", "--out", tmp_path / flag, flag)

    (compiled,), (eager,) = results(tmp_path / "--compile"), results(tmp_path / "--no-compile")
    assert [result["launches"][0]["compiled"] for result in (compiled, eager)] == [True, False]
    assert compiled["train_loss"] == pytest.approx(eager["train_loss"], rel=1e-4)
