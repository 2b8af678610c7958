"""Loading official checkpoints: recorded outputs, file formats, refusals, new heads and new sizes."""

import argparse
import collections
import dataclasses
import enum
import importlib.util
import json
import re
import warnings
from functools import partial
from pathlib import Path, PosixPath
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torch.utils.serialization
from safetensors.torch import save_file
from torch.nn import functional as F
from yacs.config import CfgNode

from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.models.registry import resolve_model
from dccbench.models.weights import load_checkpoint

RECORDED = Path(__file__).resolve().parents[2].parent / "shared" / "baselines"
# One block a stage is enough to test loading.
SHALLOW = {
    "gfnet_ti": {"depth": 1},
    "dccnet_ti": {"depth": 1},
    "deit_ti": {"depth": 1},
    "t2t_vit_7": {"depth": 1},
    "tnt_ti": {"depth": 1},
    "localvit_t": {"depth": 1},
    "vitae_t": {"depth": 1},
    "pit_ti": {"depth": [1, 1, 1]},
    "pvt_t": {"stage_depth": 1},
    "swin_t": {"depths": [2, 1, 1, 1], "embed_dim": 24},
}


def small(name, img_size=64, **arguments):
    return create_model(name, img_size=img_size, **SHALLOW.get(name, {}), **arguments).eval()


def nano(name="gfnet_nano", **arguments):
    return create_model(name, **{"img_size": 16, "num_classes": 10, **arguments})


def saved(content, path, **options):
    torch.save(content, path, **options)
    return path


def prefixed(weights, prefix="module."):
    return {prefix + key: tensor for key, tensor in weights.items()}


def changed_keys(model, weights):
    return [key for key, tensor in model.state_dict().items() if not torch.equal(tensor, weights[key])]


@pytest.fixture(scope="module")
def weights():
    return {key: torch.randn_like(tensor) for key, tensor in nano().state_dict().items()}


@pytest.mark.skipif(not RECORDED.is_dir(), reason=f"the official code's outputs are not at {RECORDED}")
@pytest.mark.parametrize("name", ["gfnet_ti", "t2t_vit_7", "tnt_ti", "localvit_t", "vitae_t", "pvt_t"])
def test_logits_match_the_official_codes(name, tmp_path):
    module_spec = importlib.util.spec_from_file_location("recorded_case", RECORDED / "case.py")
    case = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(case)
    record = json.loads((RECORDED / f"{name}.json").read_text())
    official = {
        key: torch.as_tensor(case.tensor(key, shape, record["seed"]))
        for key, shape in record["shapes"].items()
    }
    model = create_model(name, checkpoint=saved({"model": prefixed(official)}, tmp_path / "official.pth"))
    with torch.no_grad():
        logits = model.eval()(torch.from_numpy(case.image(record["seed"])))[0]
    expected = torch.tensor(record["first_logits"])
    torch.testing.assert_close(logits[: len(expected)], expected, atol=1e-4, rtol=0)


def pit_official(weights):
    return {
        re.sub(r"^transformers\.(\d)\.pool\.", lambda found: f"pools.{int(found[1]) - 1}.", key): tensor
        for key, tensor in weights.items()
    }


def swin_official(weights):
    """The authors merge patches at the end of a stage, timm at the start of the next. They save masks too."""
    official = {
        "layers.0.blocks.1.attn_mask": torch.zeros(9, 49, 49),
        "layers.0.blocks.0.attn.relative_position_index": torch.zeros(49, 49, dtype=torch.int64),
    }
    for key, tensor in weights.items():
        key = re.sub(
            r"^layers\.(\d)\.downsample", lambda found: f"layers.{int(found[1]) - 1}.downsample", key
        )
        official[key.replace("head.fc.", "head.")] = tensor
    return official


@pytest.mark.parametrize(
    ("name", "to_official"), [("deit_ti", dict), ("pit_ti", pit_official), ("swin_t", swin_official)]
)
def test_official_names_load_into_timms_networks(name, to_official, tmp_path):
    weights = small(name, num_classes=5).state_dict()
    path = saved({"model": to_official(weights)}, tmp_path / "official.pth")
    assert changed_keys(small(name, checkpoint=path), weights) == []


def renamed(weights, pattern, replacement):
    return {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}


def with_optimiser(weights):
    state = {
        n: {"step": torch.tensor(3.0), "exp_avg": tensor + 1} for n, tensor in enumerate(weights.values())
    }
    return {"optimizer": {"state": state}, "loss": torch.tensor(0.5), "model_state_dict": weights}


def whole(weights):
    model = nano()
    model.load_state_dict(weights)
    return model


BOOKKEEPING = {
    "n_averaged": torch.tensor(7),
    "losses": torch.ones(9),
    "blocks.0.total_ops": torch.zeros(1),
    "optimizer.0.exp_avg": torch.ones(2, 2, 2),
}
AS_SCRIPTS_SAVE = {
    "timm": lambda w: {"model": None, "arch": "gfnet", "state_dict": prefixed(w, "module._orig_mod.")},
    "averaged alone": lambda w: {"model_ema": prefixed(w)},
    "tutorial": with_optimiser,
    "nested": lambda w: {"trainer": {"nets": {0: w}}},
    "list": lambda w: [3, w],
    "lightning": lambda w: {
        "state_dict": prefixed(w, "net.backbone.") | {"criterion.weight": torch.ones(10)}
    },
    "prefix without a dot": lambda w: prefixed(w, "student_"),
    "blocks compiled": lambda w: renamed(w, r"^(blocks\.\d\.)", r"\1_orig_mod._checkpoint_wrapped_module."),
    "official names": lambda w: {"net": prefixed(renamed(w, r"\.mixer\.", ".filter."), "encoder.")},
    "one part in parallel": lambda w: renamed(w, r"^blocks\.", "blocks.module."),
    "a backbone beside its head": lambda w: renamed(w, r"^(?!head\.)", "backbone."),
    "a loss's class weights": lambda w: w | {"criterion.weight": torch.ones(10)},
    "averaged, in camel case": lambda w: {"modelEMA": {key: -value for key, value in w.items()}, "net": w},
    "negated views": lambda w: {key: torch.complex(value, -value).conj().imag for key, value in w.items()},
    "bookkeeping": lambda w: w | BOOKKEEPING,
    "beside another network": lambda w: {"model": nano("deit_nano").state_dict(), "student": w},
    "parameters": lambda w: dict(whole(w).named_parameters()),
    "views": lambda w: {key: torch.stack([-value, value], dim=-1)[..., 1] for key, value in w.items()},
    "whole network": lambda w: {"model": torch.nn.DataParallel(whole(w))},
}


@pytest.mark.parametrize("style", AS_SCRIPTS_SAVE)
def test_the_weights_and_their_class_count_are_found_wherever_they_lie(style, weights, tmp_path):
    path = saved(AS_SCRIPTS_SAVE[style](weights), tmp_path / "last.pth.tar")
    assert changed_keys(nano(checkpoint=path, num_classes=None), weights) == []


@pytest.mark.parametrize("extra", ["dist_token", "blocks.0.gamma", "blocks.4.norm1.bias", "fc_norm.weight"])
def test_a_tensor_that_could_change_the_output_is_not_bookkeeping(extra, weights, tmp_path):
    tensor = torch.ones(1, 1, 64) if extra == "dist_token" else torch.ones(64)
    with pytest.raises(InputError, match=f"the model has no {extra}"):
        nano(checkpoint=saved(weights | {extra: tensor}, tmp_path / "more.pth"))


@pytest.mark.parametrize(
    ("default", "other", "flat"),
    [
        ("model", "model_ema", False),
        ("state_dict_ema", "state_dict", False),
        ("model_ema", "best", False),
        ("net", "ema_net", False),
        ("student", "ema.net", True),
        ("top-level", "module", True),
    ],
)
def test_of_two_sets_the_default_is_named_and_the_other_can_be_chosen(
    default, other, flat, weights, tmp_path
):
    second = {key: -tensor for key, tensor in weights.items()}
    prefix = "" if default == "top-level" else f"{default}."
    content = (
        prefixed(second, f"{other}.") | prefixed(weights, prefix)
        if flat
        else {other: second, default: weights}
    )
    path, model = saved(content, tmp_path / "both.pth"), nano()

    loaded = load_checkpoint(model, resolve_model("gfnet_nano", 16), path)

    assert (loaded.set_name, loaded.other_sets, changed_keys(model, weights)) == (default, (other,), [])
    assert changed_keys(nano(checkpoint=path, weights=other), second) == []
    with pytest.raises(InputError, match=f"no weights named 'swa', only '{default}', '{other}'"):
        nano(checkpoint=path, weights="swa")


class Trainer:
    @dataclasses.dataclass(slots=True)
    class Config:
        parent: object = None

    class Stages(list):
        pass

    class Mode(enum.Enum):
        FAST = 1


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("as_zip", [True, False])
def test_objects_of_any_class_may_lie_beside_the_weights(protocol, as_zip, weights, tmp_path):
    config = Trainer.Config()
    config.parent = {"child": config}
    content = {
        "objects": [config, Trainer.Stages([1, 2]), Trainer.Stages([1]), {Trainer.Mode.FAST: {1, 2}}],
        "config": CfgNode({"MODEL": {"DEPTH": 4}}),
        "history": collections.defaultdict(list, loss=collections.deque([0.5])),
        "random": (np.random.default_rng(0), np.arange(3), torch.get_rng_state(), torch.device("cpu")),
        "model": weights,
    }
    path = saved(content, tmp_path / "w.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    assert changed_keys(nano(checkpoint=path), weights) == []


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_every_floating_point_type_is_read_as_torch_reads_it(dtype, weights, tmp_path):
    path = saved({key: tensor.to(dtype) for key, tensor in weights.items()}, tmp_path / "w.pt")
    expected = {key: tensor.float() for key, tensor in torch.load(path, weights_only=True).items()}
    assert changed_keys(nano(checkpoint=path), expected) == []


def test_a_zeroed_block_is_refused_but_a_file_without_checksums_is_read(weights, tmp_path):
    path = saved(weights, tmp_path / "w.pt")
    content = path.read_bytes()
    start = content.index(weights["head.weight"].numpy().tobytes())
    path.write_bytes(content[:start] + bytes(512) + content[start + 512 :])
    with pytest.raises(InputError, match="damaged"):
        nano(checkpoint=path)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        assert changed_keys(nano(checkpoint=saved(weights, path)), weights) == []


def test_a_file_that_repeats_its_tensors_without_end_is_refused(tmp_path):
    content = [torch.ones(1)]
    for _ in range(40):
        content = [content] * 8
    with (
        mock.patch("dccbench.models.weights.read.MAX_TENSORS", 1000),
        pytest.raises(InputError, match="over 1,000"),
    ):
        nano(checkpoint=saved(content, tmp_path / "w.pt"))


@pytest.mark.parametrize("numpy_core", [b"numpy.core", b"numpy._core"])
def test_arguments_and_numpy_scores_may_lie_beside_the_weights(numpy_core, weights, tmp_path):
    content = {
        "state_dict": weights,
        "args": argparse.Namespace(lr=1e-3, output_dir=PosixPath("/runs")),
        "metric": np.float64(71.7),
        "epoch": np.int64(299),
    }
    # The format from before PyTorch 1.6 is a plain stream, in which a module's name can be swapped.
    path = saved(content, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    path.write_bytes(re.sub(rb"numpy\._?core", numpy_core, path.read_bytes()))
    assert changed_keys(nano(checkpoint=path), weights) == []


@pytest.mark.parametrize("name", [*SHALLOW, "gmlp_ti", "resnet18"])
def test_a_runs_own_weights_load_with_their_class_count(name, tmp_path):
    weights = small(name, num_classes=5).state_dict()
    save_file(weights, tmp_path / "weights.safetensors")
    assert changed_keys(small(name, checkpoint=tmp_path / "weights.safetensors"), weights) == []


def test_timm_passes_the_checkpoint_on(weights, tmp_path):
    path = saved(weights, tmp_path / "plain.pth")
    assert changed_keys(timm.create_model("gfnet_nano", img_size=16, checkpoint=str(path)), weights) == []


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@pytest.mark.parametrize("as_zip", [True, False])
def test_pickled_code_is_not_run(as_zip, weights, tmp_path):
    content = {"model": weights, "hook": MakesAFolder(tmp_path / "made")}
    path = saved(content, tmp_path / "code.pth", _use_new_zipfile_serialization=as_zip)
    assert changed_keys(nano(checkpoint=path), weights) == []
    assert not (tmp_path / "made").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "save", [torch.save, partial(torch.save, _use_new_zipfile_serialization=False), save_file]
)
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused(save, kept, weights, tmp_path):
    path = tmp_path / "cut"
    save(weights, path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="cut is truncated"):
        nano(checkpoint=path)


def test_what_is_not_a_checkpoint_is_refused(tmp_path):
    (tmp_path / "page.pth").write_text("<!DOCTYPE html><title>Not found</title>")
    for path, message in [
        (tmp_path / "absent.pth", "No such file"),
        (tmp_path, "Is a directory"),
        (tmp_path / "page.pth", "is not a PyTorch or safetensors checkpoint"),
        (saved(torch.zeros(3), tmp_path / "tensor.pt"), "holds no weights"),
        (saved({"epoch": 3}, tmp_path / "log.pt"), "holds no weights"),
    ]:
        with pytest.raises(InputError, match=message) as refusal:
            nano(checkpoint=path)
        assert str(path) in str(refusal.value)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (
            "dccnet_nano",
            "gfnet_nano",
            r"the model has no blocks\.0\.mixer\.w1, blocks\.0\.mixer\.w2, .* 5 more",
        ),
        ("gfnet_nano", "dccnet_nano", r"the file lacks blocks\.0\.mixer\.w1"),
        ("gfnet_nano", "deit_nano", r"the file lacks cls_token"),
    ],
)
def test_another_networks_file_is_refused_and_changes_nothing(source, target, message, tmp_path):
    path = saved(nano(source).state_dict(), tmp_path / "other.pth")
    model = nano(target)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(InputError, match=f"does not fit {target}: {message}"):
        load_checkpoint(model, resolve_model(target, 16), path)
    assert changed_keys(model, before) == []


@pytest.mark.parametrize("name", ["tnt_ti", "swin_t", "pit_ti", "gmlp_ti", "pvt_t"])
def test_a_foreign_file_is_refused_whatever_the_converter_makes_of_it(name, weights, tmp_path):
    with pytest.raises(InputError, match=f"does not fit {name}: the file lacks"):
        small(name, checkpoint=saved(weights, tmp_path / "gfnet.pth"))


@pytest.mark.parametrize("name", ["gfnet_nano", "deit_nano"])
@pytest.mark.parametrize("arguments", [{"patch_size": 8}, {"embed_dim": 32}])
def test_another_patch_or_width_is_refused(name, arguments, tmp_path):
    path = saved(nano(name).state_dict(), tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"shapes differ at .*\(file \[.*\], model \[.*\]\)"):
        nano(name, checkpoint=path, **arguments)


def test_a_smaller_networks_refusal_does_not_blame_its_prefix(tmp_path):
    path = saved(prefixed(nano(depth=1).state_dict(), "net."), tmp_path / "shallow.pth")
    with pytest.raises(InputError, match=r"the file lacks blocks\.1\.[^;]*$"):
        nano(checkpoint=path)


def test_a_file_without_a_head_is_refused(weights, tmp_path):
    path = saved({key: weights[key] for key in weights if "head" not in key}, tmp_path / "headless.pth")
    with pytest.raises(InputError, match=r"the file lacks head\.weight, head\.bias"):
        nano(checkpoint=path)


@pytest.mark.parametrize(("classes", "replaced"), [(10, False), (3, True), (0, True)])
def test_a_new_class_count_keeps_the_fresh_head(classes, replaced, weights, tmp_path):
    model = nano(num_classes=classes)
    fresh_head = {key: tensor.clone() for key, tensor in model.state_dict().items() if "head" in key}
    loaded = load_checkpoint(model, resolve_model("gfnet_nano", 16), saved(weights, tmp_path / "ten.pth"))
    assert loaded.other_classes == (10 if replaced else None)
    assert changed_keys(model, weights | fresh_head if replaced else weights) == []


@pytest.mark.parametrize(("old", "new"), [(64, 96), (96, 64)])
@pytest.mark.parametrize("name", SHALLOW)
def test_a_new_size_and_class_count_change_only_tables_filters_and_head(name, old, new, tmp_path):
    weights = small(name, old, num_classes=5).state_dict()
    model = small(name, new, num_classes=3, checkpoint=saved(weights, tmp_path / "old.pth"))
    may_change = re.compile(r"pos_embed|patch_pos|bias_table|complex_weight|^head\.")
    assert [key for key in changed_keys(model, weights) if not may_change.search(key)] == []
    with torch.no_grad():
        logits = model(torch.randn(1, 3, new, new))
    assert logits.shape == (1, 3)
    assert logits.isfinite().all()


def resized_plane(plane, size, mode, align_corners=False):
    return F.interpolate(plane[None, None], size=size, mode=mode, align_corners=align_corners)[0, 0]


def test_filters_resize_with_corners_aligned_and_their_table_without(weights, tmp_path):
    model = nano(img_size=(28, 20), checkpoint=saved(weights, tmp_path / "16px.pth"))
    old_filter = weights["blocks.2.mixer.complex_weight"][:, :, 9, 1]
    new_filter = model.blocks[2].mixer.complex_weight[:, :, 9, 1]
    torch.testing.assert_close(new_filter, resized_plane(old_filter, (7, 3), "bicubic", align_corners=True))
    old_table = weights["pos_embed"][0, :, 9].view(4, 4)
    torch.testing.assert_close(
        model.pos_embed[0, :, 9].view(7, 5), resized_plane(old_table, (7, 5), "bicubic")
    )


@pytest.mark.parametrize(
    ("name", "key", "old", "new", "mode"),
    [("localvit_t", "pos_embed", 4, 6, "bicubic"), ("pvt_t", "stages.3.pos_embed", 2, 3, "bilinear")],
)
def test_a_class_tokens_position_survives_resizing(name, key, old, new, mode, tmp_path):
    weights = small(name, 64).state_dict()
    table = small(name, 96, checkpoint=saved(weights, tmp_path / "64px.pth")).state_dict()[key][0]
    assert torch.equal(table[0], weights[key][0, 0])
    expected = resized_plane(weights[key][0, 1:, 9].view(old, old), (new, new), mode)
    torch.testing.assert_close(table[1:, 9].view(new, new), expected)


def test_frozen_sinusoids_are_rebuilt_for_a_new_size(tmp_path):
    path = saved(small("t2t_vit_7", 32).state_dict(), tmp_path / "32px.pth")
    assert torch.equal(small("t2t_vit_7", 64, checkpoint=path).pos_embed, small("t2t_vit_7", 64).pos_embed)


def test_pvt_with_224_px_tables_computes_the_same_as_with_those_tables_shrunk(tmp_path):
    large = small("pvt_t", 32, table_size=224)
    fitted = small("pvt_t", 32, checkpoint=saved(large.state_dict(), tmp_path / "large.pth"))
    images = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        torch.testing.assert_close(fitted(images), large(images))


def test_gmlp_cannot_change_size(tmp_path):
    path = saved(small("gmlp_ti", 32).state_dict(), tmp_path / "32px.pth")
    with pytest.raises(
        InputError, match=r"gate\.proj\.weight \(file \[4, 4\], model \[16, 16\]\).*image size"
    ):
        small("gmlp_ti", 64, checkpoint=path)


@pytest.mark.parametrize("name", ["gfnet_nano", "deit_nano"])
def test_resizing_that_nobody_asked_for_is_warned_of(name, tmp_path):
    path = saved(nano(name).state_dict(), tmp_path / "16px.pth")
    with pytest.warns(UserWarning, match=r"resized to 224 px.*dccbench\.load_model") as warned:
        model = create_model(name, checkpoint=path)
    assert warned[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        create_model(name, checkpoint=path, img_size=224)
        create_model(name, checkpoint=saved(model.state_dict(), tmp_path / "224px.pth"), num_classes=3)
