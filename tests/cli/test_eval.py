import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from dccbench.analysis import load
from dccbench.analysis.class_order import Head, better_order, choose_order
from dccbench.data.batches import HeldOutBatches
from dccbench.data.classes import imagenet_names, numbered, with_sorted_classes
from dccbench.data.dataset import open_held_out
from dccbench.data.splits import DecodedSplit, Source
from dccbench.errors import InputError
from dccbench.models import create_model
from dccbench.records.scores import read_outside_scores
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, made_up, write
from tests.support import cli, needs_shared, refused, succeed

RESNET = "resnet18.a1_in1k"


def scored(*arguments):
    return json.loads(succeed("eval", *arguments, "--json").out)


@pytest.fixture(scope="module")
def resnet():
    try:
        return load.from_pretrained(RESNET)
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"needs a download: {error}")


@needs_shared
@pytest.mark.slow
def test_pretrained_agrees_with_timms_pipeline_on_every_image(tmp_path, resnet, monkeypatch):
    pictures = Pictures([], layouts.real_photos())
    folders, kaggle = (
        layout(tmp_path / layout.__name__, pictures) for layout in (layouts.folders, layouts.kaggle)
    )
    model = timm.create_model(RESNET, pretrained=True).eval()
    class_map = write(tmp_path / "classes.txt", "\n".join(imagenet_names()))
    theirs = timm.data.create_dataset("", str(folders), "val", class_map=str(class_map))
    theirs.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs, targets = next(iter(torch.utils.data.DataLoader(theirs, batch_size=100)))
    # One image a class, so this is the order in which they are scored.
    inputs, targets = inputs[targets.argsort()], targets.sort().values
    seen = []
    monkeypatch.setattr(load, "from_pretrained", {RESNET: resnet}.get)

    with resnet.model.register_forward_hook(lambda _, given, logits: seen.append((given[0], logits))):
        result = scored(RESNET, "--pretrained", "--data", kaggle)

    logits = torch.cat([logits for _, logits in seen])
    hits = logits[:, targets].topk(5).indices == torch.arange(100)[:, None]
    assert result["unmasked_top1"] == pytest.approx((logits.argmax(1) == targets).sum().item())
    assert (result["top1"], result["top5"], result["evaluated"]) == (hits[:, 0].sum(), hits.sum(), 100)
    assert (result["weights"], result["class_order"]) == (RESNET, "names")
    torch.testing.assert_close(resnet.model.state_dict(), model.state_dict(), atol=0, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(logits[::25], model(inputs[::25]), atol=1e-3, rtol=0)
    batches = HeldOutBatches(
        open_held_out(str(folders)).held_out, resnet.preprocessing, torch.device("cpu"), 0
    )
    for ours in (torch.cat([given for given, _ in seen]), next(batches.share(100, 0, 1))[0]):
        assert (ours - inputs).abs().max() <= 1e-6


@pytest.fixture(scope="module")
def says_crane(tmp_path_factory):
    """A 1000-way network whose first choice is always the second crane, and whose second is tench."""
    model = create_model("dccnet_nano", img_size=8)
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias.copy_(-torch.arange(1000.0))[517] = 1
    path = tmp_path_factory.mktemp("weights") / "crane.safetensors"
    save_file(model.state_dict(), path)
    return "dccnet_nano", "--checkpoint", path, "--size", 8


@pytest.mark.parametrize("layout", layouts.IMAGENET_LAYOUTS)
def test_a_subset_scores_against_a_1000_way_head_in_every_layout(tmp_path, says_crane, layout):
    result = scored(*says_crane, "--data", layout(tmp_path, made_up(val=10)))
    assert (result["top1"], result["top5"], result["evaluated"]) == (40, 100, 10)
    assert result["masked"]


def test_outputs_of_classes_that_the_data_lacks_are_masked(tmp_path, says_crane):
    rows = made_up(IDS[:2], val=4).val
    both, tench = (
        scored(*says_crane, "--data", layouts.folders(tmp_path / str(len(own)), Pictures([], own)))
        for own in (rows, rows[1::2])
    )
    assert (both["top1"], both["unmasked_top1"], both["masked"]) == (50, 0, True)
    assert (tench["top1"], tench["top5"], tench["masked"]) == (0, 100, False)


def test_classes_that_the_head_lacks_are_refused(tmp_path, says_crane):
    root = layouts.folders(tmp_path, made_up((IDS[0], "n09999999")))
    assert "lack 'n09999999'" in refused("eval", *says_crane, "--data", root)
    assert "10 classes are not the 1000" in refused("eval", *says_crane, "--data", "digits")


@pytest.mark.parametrize(
    ("name", "share", "mean"),
    [
        *(("pit_ti", 0.9, 0.485), ("gmlp_ti", 0.875, 0.5), ("gfnet_ti", 0.875, 0.485)),
        *(("t2t_vit_7", 0.9, 0.485), ("vitae_t", 0.9, 0.485)),
    ],
)
def test_a_checkpoint_gets_its_baselines_own_preprocessing(tmp_path, name, share, mean):
    save_file(create_model(name).state_dict(), tmp_path / "w.safetensors")
    root = layouts.folders(tmp_path / "data", made_up(val=1))
    used = scored(name, "--checkpoint", tmp_path / "w.safetensors", "--data", root)["preprocessing"]
    assert (used["input_size"], used["crop_share"], used["mean"][0]) == ([224, 224], share, mean)


COLOURS = [(red, green, blue) for red in (20, 235) for green in (20, 128, 235) for blue in (20, 235)]


def swatch(output):
    return layouts.encode(Image.new("RGB", (8, 8), COLOURS[output]), "PNG")


@pytest.fixture(scope="module")
def knows_colours(tmp_path_factory):
    """Output n is the largest for the nth colour. The file's second set is one output off."""
    torch.manual_seed(0)
    model = create_model("gfnet_nano", img_size=8, num_classes=len(COLOURS)).eval()
    transform = timm.data.create_transform(8)
    with torch.no_grad():
        images = torch.stack([transform(Image.new("RGB", (8, 8), colour)) for colour in COLOURS])
        features = model.forward_head(model.forward_features(images), pre_logits=True)
        model.head.weight.copy_(torch.nn.functional.normalize(features))
    good, path = model.state_dict(), tmp_path_factory.mktemp("weights") / "colours.pth"
    torch.save({"model": good, "model_ema": good | {"head.weight": good["head.weight"].roll(1, 0)}}, path)
    return "gfnet_nano", "--checkpoint", path, "--size", 8


def colour_folders(root, names):
    return layouts.folders(root, Pictures([], [(name, swatch(output)) for output, name in enumerate(names)]))


NUMBERS, WORDS = [str(number) for number in range(12)], [f"{letter}-class" for letter in "lkjihgfedcba"]


def test_the_weights_and_the_class_order_are_named_and_can_be_chosen(tmp_path, knows_colours):
    data = ("--data", colour_folders(tmp_path, NUMBERS))
    done = succeed("eval", *knows_colours, *data)
    assert done.out == "top-1 100.00, top-5 100.00 on 12 images\n"
    assert "Weights: model (for model_ema, use --weights)" in done.err
    assert "Class order: natural" in done.err
    assert "probably" not in done.err
    assert "resized" not in done.err
    assert "resized to 12 px" in succeed("eval", *knows_colours[:-1], 12, *data).err
    averaged = scored(*knows_colours, *data, "--weights", "model_ema")
    assert (averaged["top1"], averaged["weights"], averaged["other_weights"]) == (0, "model_ema", ["model"])


@pytest.mark.parametrize("names", [WORDS, ["crane", *WORDS[:10], "crane"]])
def test_outside_weights_get_the_numbers_that_the_data_stores(tmp_path, knows_colours, names):
    layouts.parquet_file(tmp_path / "test-0.parquet", list(map(swatch, range(12))), list(range(12)), names)
    result = scored(*knows_colours, "--data", tmp_path)
    assert (result["top1"], result["class_order"]) == (100, "stored")


@pytest.mark.parametrize(
    ("names", "assumed", "right"),
    [(sorted(NUMBERS), "natural", "text"), ([f"class{number}" for number in NUMBERS], "text", "natural")],
)
def test_a_wrong_class_order_is_refused_until_one_is_given(tmp_path, knows_colours, names, assumed, right):
    command = (*knows_colours, "--data", colour_folders(tmp_path, names))
    found = f"top-1 is 16.67 in the class order '{assumed}', but 100.00 with --class-order {right}"
    done = cli("eval", *command)
    assert (done.code, done.out, found in done.err) == (2, "", True)
    assert scored(*command, "--class-order", right)["top1"] == 100
    assert found in succeed("eval", *command, "--class-order", assumed).err


def test_an_unusual_class_order_is_noticed_too(tmp_path, knows_colours):
    rows = [(name, swatch(output)) for output, name in enumerate(WORDS)] * 2
    done = cli("eval", *knows_colours, "--data", layouts.folders(tmp_path, Pictures([], rows)))
    assert (done.code, "but 100.00 in an order that is none of the usual" in done.err) == (2, True)


@pytest.mark.parametrize("accuracy", [0, 0.1, 0.5])
@pytest.mark.parametrize(("classes", "each"), [(2, 10), (10, 1), (10, 30), (100, 3)])
def test_chance_is_not_taken_for_a_better_order(accuracy, classes, each):
    rng, labels = np.random.default_rng(0), np.arange(classes).repeat(each)
    source = Source(
        "", numbered(classes), None, DecodedSplit(np.zeros((len(labels), 1, 1, 3), np.uint8), labels)
    )
    order = choose_order(source, Head(classes), "")
    for _ in range(10):
        predicted = np.where(
            rng.random(len(labels)) < accuracy, labels, rng.integers(classes, size=len(labels))
        )
        assert better_order(source, Head(classes), order, predicted) is None


@pytest.mark.parametrize(("share", "is_noticed"), [(0.1, False), (0.7, True)])
def test_imagenets_habitual_mistakes_are_not_taken_for_another_order(share, is_noticed):
    rng, labels = np.random.default_rng(0), np.arange(200).repeat(30)
    split = DecodedSplit(np.zeros((len(labels), 1, 1, 3), np.uint8), labels)
    source = Source("", tuple(imagenet_names())[:200], None, split)
    predicted = np.where(
        rng.random(len(labels)) < share, (labels + 1) % 200, rng.integers(200, size=len(labels))
    )
    assert (
        bool(better_order(source, Head(1000), choose_order(source, Head(1000), ""), predicted)) == is_noticed
    )


def test_several_models_are_scored_and_kept_though_one_fails(tmp_path, knows_colours):
    name, _, file, *size = knows_colours
    out, data = tmp_path / "out", colour_folders(tmp_path / "data", NUMBERS)
    files = ("--checkpoint", file, "--checkpoint", tmp_path / "absent.pth", "--checkpoint", file)
    command = ("eval", name, "deit_nano", "gfnet_nano_res2", *files, *size, "--data", data, "--out", out)
    done = cli(*command, "--json")
    assert (done.code, "1 of 3 models could not be scored" in done.err) == (2, True)
    rows = [(row["model"], row["top1"]) for row in json.loads(done.out)]
    assert rows[0] == (name, 100)
    assert "not ImageNet's standard validation set (12 classes, not 1,000;" in " ".join(done.err.split())
    assert json.loads(done.out)[0]["is_imagenet_validation"] is False
    assert "gfnet_nano_res2" in cli(*command).out
    kept = read_outside_scores(out)
    assert [(each.weights.model.name, each.top1) for each in kept] == rows
    assert (kept[0].weights.name, kept[0].weights.origin, kept[0].image_size) == (
        "colours.pth (model)",
        "file",
        8,
    )
    assert not kept[0].is_imagenet_validation


@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_folder_of_corruptions_gives_their_mean(tmp_path, knows_colours, as_arrays):
    root, shown = tmp_path / "colours-c", {"fog/1": range(12), "snow/1": [*range(6), *[0] * 6]}
    for name, outputs in shown.items():
        if as_arrays:
            np.save(write(root / "labels.npy", ""), np.arange(12))
            np.save(root / name[:-2], np.uint8([np.full((8, 8, 3), COLOURS[output]) for output in outputs]))
        else:
            layouts.folders(root, Pictures([], list(zip(NUMBERS, map(swatch, outputs), strict=True))), name)
    done = succeed("eval", *knows_colours, "--data", root, "--out", tmp_path / "out")
    assert "on 24 images, as a mean over 2 sets" in done.out
    (kept,) = read_outside_scores(tmp_path / "out")
    assert (kept.data, kept.top1, kept.correct) == ("colours-c", 75, None)
    parts = {"fog": 100, "snow": 50} if as_arrays else {"fog/1": 100, "snow/1": 50}
    assert {part.name: part.top1 for part in kept.parts} == parts
    one = scored(*knows_colours, "--data", root / ("snow.npy" if as_arrays else "snow/1"))
    assert (one["data"], one["top1"]) == ("snow.npy" if as_arrays else "snow/1", 50)


def test_labels_may_count_from_1(tmp_path, knows_colours):
    layouts.metadata_csv(tmp_path, Pictures([("1", swatch(0))], [(str(n + 1), swatch(n)) for n in range(12)]))
    assert scored(*knows_colours, "--data", tmp_path / "val")["top1"] == 100

    held_out = DecodedSplit(np.zeros((3, 1, 1, 3), np.uint8), np.arange(1, 4))
    source = Source("parquet", tuple("0123"), None, held_out, stored_order=tuple("0123"))
    order = choose_order(source, Head(4, tuple("1234")), "data")
    assert (order.name, order.outputs[held_out.labels].tolist()) == ("names", [0, 1, 2])


def test_another_programs_result_file_is_no_record(tmp_path, knows_colours):
    save_file(torch.load(knows_colours[2])["model"], weights := tmp_path / "checkpoint-10.safetensors")
    write(tmp_path / "result.json", '{"loss": 1}')
    data = colour_folders(tmp_path / "data", NUMBERS)
    assert scored("gfnet_nano", "--checkpoint", weights, "--size", 8, "--data", data)["top1"] == 100


def test_a_file_gives_any_order_even_for_some_of_the_classes(tmp_path, knows_colours):
    command = (*knows_colours, "--data", colour_folders(tmp_path / "data", WORDS[:5]), "--class-order")
    result = scored(*command, write(tmp_path / "notepad.txt", "\ufeff" + " \r\n".join(WORDS) + "\r\n\r\n"))
    assert (result["top1"], result["class_order"]) == (100, "file")
    for order, message in [
        (write(tmp_path / "short.txt", "\n".join(WORDS[:11])), "11 lines, but the weights have 12 outputs"),
        (write(tmp_path / "twice.txt", "\n".join([*WORDS[:11], WORDS[0]])), "'l-class' more than once"),
        (write(tmp_path / "other.txt", "\n".join(NUMBERS)), "lack 'h-class'"),
        ("stored", "does not exist for this data"),
        ("alphabetical", "one of names, wordnet, stored, text, natural"),
    ]:
        assert message in cli("eval", *command, order).err


def test_a_run_that_recorded_cifars_misspelt_class_is_still_matched_by_name():
    recorded = ("couch", "cra", "crocodile")
    held_out = DecodedSplit(np.zeros((3, 1, 1, 3), np.uint8), np.arange(3))
    source = with_sorted_classes(Source("parquet", recorded, None, held_out))
    order = choose_order(source, Head(3, recorded), "data")
    assert (source.classes[1], order.name, order.outputs.tolist()) == ("crab", "names", [0, 1, 2])


def test_imagenet_under_other_words_is_matched_by_its_stored_numbers():
    words = tuple(name.split(",")[0] for name in imagenet_names().values())
    held_out = DecodedSplit(np.zeros((1000, 1, 1, 3), np.uint8), np.arange(1000))
    source = with_sorted_classes(Source("parquet", words, None, held_out, stored_order=words))
    order = choose_order(source, Head(1000, tuple(imagenet_names())), "data")
    assert (order.name, order.outputs[source.held_out.labels].tolist()) == ("stored", list(range(1000)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "add --pretrained or --checkpoint"),
        (["--pretrained", "--checkpoint", "x.pth"], "either"),
        (["--pretrained", "--size", "32"], "--size goes with --checkpoint"),
        (["--pretrained", "--weights", "ema"], "--weights goes with --checkpoint"),
        (["gfnet_ti", "--checkpoint", "x.pth"], "one --checkpoint FILE for each MODEL"),
        (["--checkpoint", "absent.pth"], "absent.pth"),
    ],
)
def test_mistaken_arguments(arguments, message):
    assert message in refused("eval", "deit_ti", "--data", "digits", *arguments)
