import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from dccbench.analysis.filters import filters, measure_gates, summarise_gate
from dccbench.models import create_model
from dccbench.records.formats import Result
from dccbench.report.figures.spectrum import centred_spectra
from tests.support import refused, results, succeed


def small(name="dccnet_nano", size=(16, 20), **arguments):
    torch.manual_seed(0)
    model = create_model(name, img_size=size, num_classes=5, depth=2, **arguments).eval()
    for key, parameter in model.named_parameters():
        if "mixer" in key:
            parameter.data *= 20
    return model


@pytest.mark.parametrize(
    "name", ["dccnet_nano", "dccnet_nano_plus1", "dccnet_nano_spatial", "gfnet_nano", "dccnet_pyramid_nano"]
)
@pytest.mark.parametrize("size", [(16, 20), (20, 16)])
def test_the_drawn_filter_is_what_the_layer_does_to_the_tokens(name, size):
    model, image, seen = small(name, size), torch.randn(1, 3, *size), []
    model.blocks[-1].mixer.register_forward_hook(lambda mixer, given, y: seen.append((given[0], y)))

    drawn = centred_spectra(filters(model, image)[-1])

    with torch.no_grad():
        model(image)
    before, after = (np.fft.fft2(tokens[0].permute(2, 0, 1)[: len(drawn)].numpy()) for tokens in seen[-1])
    error = np.fft.ifftshift(drawn, axes=(1, 2)) * before - after
    assert abs(error).max() < 1e-3 * abs(after).max()


def test_variation_is_0_for_a_fixed_gate_and_1_for_one_with_no_fixed_part():
    swing = torch.tensor([1j, -1j])
    gate = torch.stack([torch.full_like(swing, 3 + 4j), 5 * swing, 4 + 3 * swing, 0 * swing], dim=1)

    found = summarise_gate(gate)

    assert found.variation_by_channel == pytest.approx((0, 1, 0.6, 0), abs=1e-5)
    assert found.variation == pytest.approx(((25 + 9) / 75) ** 0.5)


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_freezing_costs_accuracy_only_if_the_gate_is_dynamic(is_dynamic):
    model, images = small("dccnet_nano_plus1"), torch.randn(200, 3, 16, 20)
    for block in model.blocks:
        block.mixer.w1.data *= is_dynamic
    with torch.no_grad():
        model.head.bias -= model(images).mean(dim=0)
        labels = model(images).argmax(dim=1)

    gates = measure_gates(model, lambda: zip(images.split(64), labels.split(64), strict=True))

    assert (gates.images, gates.top1) == (200, 100)
    assert gates.top1_frozen < 90 if is_dynamic else gates.top1_frozen == 100
    assert all((layer.variation > 0.1) == is_dynamic for layer in gates.layers)


def skip_drawing(monkeypatch):
    """Drawing takes most of the command's time, so each kind of plot is drawn once."""
    monkeypatch.setattr("dccbench.report.figures.spectrum.spectrum_plots", lambda record: [])


def stored(folder):
    return json.loads((folder / "spectrum.json").read_text())


@pytest.mark.slow
def test_a_run_folder_is_all_that_it_needs(trained):
    shown = succeed("spectrum", trained["dccnet"]).out

    gates = stored(trained["dccnet"])["gates"]
    assert (gates["images"], gates["top1"]) == (45, results(trained["out"])[0]["top1"])
    assert "Frozen" in shown
    for name in ("spectrum", "gate"):
        assert Image.open(trained["dccnet"] / f"{name}.png").convert("L").getextrema()[0] < 50
        assert (trained["dccnet"] / f"{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_an_image_gets_its_own_filters(trained, tmp_path, monkeypatch):
    for colour in ("red", "blue"):
        Image.new("RGB", (50, 30), colour).save(image := tmp_path / f"${colour}_$.jpg")
        succeed("spectrum", trained["dccnet"], "--image", image, "--out", tmp_path / colour, "--images", 10)
        skip_drawing(monkeypatch)

    red, blue = stored(tmp_path / "red"), stored(tmp_path / "blue")
    assert (red["image"], red["gates"]["images"]) == ("$red_$.jpg", 10)
    assert red["layers"] != blue["layers"]


@pytest.mark.slow
def test_without_the_data_it_draws_the_static_filters_and_says_why(trained, tmp_path, monkeypatch):
    moved = trained["data"].rename(tmp_path / "moved")
    try:
        done = succeed("spectrum", trained["dccnet"], "--out", tmp_path / "without")
        skip_drawing(monkeypatch)
        succeed("spectrum", trained["dccnet"], "--out", tmp_path / "with", "--data", moved)
        again = succeed("spectrum", trained["dccnet"], "--out", tmp_path / "with")
    finally:
        moved.rename(trained["data"])

    assert "--data" in done.err
    assert "kept as it is" in again.err
    assert stored(tmp_path / "without")["gates"] is None
    assert stored(tmp_path / "with")["gates"]["images"] == 45


@pytest.mark.parametrize("words", [["--data", "{}"], ["--data=other", "--data={}"]])
@pytest.mark.slow
def test_the_first_releases_records_give_the_data_in_their_command(trained, tmp_path, words):
    record = json.loads((trained["dccnet"] / "result.json").read_text())
    del record["launches"][0]["data"]
    record["launches"][0]["command"] = ["dccbench", "run", *(word.format(trained["data"]) for word in words)]
    (tmp_path / "result.json").write_text(json.dumps(record))
    assert Result.read(tmp_path).launches[0].data == str(trained["data"])


@pytest.mark.slow
def test_a_file_name_that_is_not_utf8_is_recorded_with_escapes(trained, tmp_path):
    Image.new("RGB", (8, 8)).save(image := tmp_path / os.fsdecode(b"caf\xe9.png"))
    succeed("spectrum", trained["dccnet"], "--image", image, "--out", tmp_path, "--images", 2)
    assert stored(tmp_path)["image"] == r"caf\xe9.png"


@pytest.mark.slow
def test_another_programs_file_is_not_replaced(trained, tmp_path, monkeypatch):
    skip_drawing(monkeypatch)
    (tmp_path / "spectrum.json").write_text("[1]")
    assert "spectrum.json" in refused("spectrum", trained["dccnet"], "--out", tmp_path)
    assert stored(tmp_path) == [1]


@pytest.mark.slow
def test_gfnet_has_filters_but_no_gate(trained, tmp_path):
    succeed("spectrum", trained["gfnet"], "--out", tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"spectrum.json", "spectrum.pdf", "spectrum.png"}


@pytest.mark.slow
def test_mistakes_are_named(trained, tmp_path):
    (tmp_path / "notes.png").write_text("no image")

    assert "no Fourier filter" in refused("spectrum", trained["deit"])
    assert "not a finished run" in refused("spectrum", trained["out"])
    assert "notes.png" in refused("spectrum", trained["dccnet"], "--image", tmp_path / "notes.png")
    assert "absent.png" in refused("spectrum", trained["dccnet"], "--image", tmp_path / "absent.png")
