import hashlib
import json
import os
import shutil
import threading
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from dccbench.data import download
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture, write
from tests.support import TINY, cli, refused, results, run_folders, succeed

LATIN1 = os.fsdecode(b"caf\xe9")


def test_check_says_what_it_found(tmp_path):
    out = succeed("data", "check", layouts.kaggle(tmp_path, made_up())).out
    for fact in ("LOC_val_solution.csv", f"3 ({', '.join(IDS)})", "12 images", "6 images", "bad files    0"):
        assert fact in out
    assert "not the complete ImageNet-1k: 3 classes, not 1,000" in out


def test_check_recognises_a_standard_set(monkeypatch):
    from dccbench.spec.paper import Protocol, StandardData, load_paper

    digits = StandardData(name="Digits", classes=10, train_images=1437, held_out_images=360)
    assert "not ImageNet-1k or CIFAR-100" in succeed("data", "check", "digits").out
    paper = load_paper().model_copy(update={"protocols": {"digits": Protocol(label="", data=digits)}})
    monkeypatch.setattr("dccbench.spec.paper.load_paper", lambda: paper)
    assert json.loads(succeed("data", "check", "digits", "--json").out)["standard"] == "Digits"


def test_check_lists_every_bad_file_with_progress(tmp_path, monkeypatch):
    monkeypatch.setattr("dccbench.cli.data.LINE_EVERY_S", 0)
    root = layouts.folders(tmp_path, made_up())
    bad = [
        write(root / "train" / IDS[0] / "cut.jpg", encode(picture(0, 200, 200))[:-400]),
        write(root / "train" / IDS[1] / "empty.jpg", b""),
        root / "val" / IDS[2] / "link.jpg",
    ]
    bad[-1].symlink_to(root / "gone.jpg")
    done = cli("data", "check", root, "--json")
    assert done.code == 2
    assert [line.partition(":")[0] for line in json.loads(done.out)["bad_files"]] == list(map(str, bad))
    assert "21 of 21 images checked" in done.err
    assert all(str(file) in cli("data", "check", root).out for file in bad)


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """A study on odd names, one never held out. Returns the data, the output folder and what was said."""
    root, pictures = tmp_path_factory.mktemp("flawed"), made_up((LATIN1, "couch", "crab", "crocodile"))
    data = layouts.folders(root / LATIN1, Pictures(pictures.train, pictures.val[:3]))
    budget = ("--set", "steps=1", "--set", "warmup_steps=0", "--set", "batch_size=4", "--seeds", "0,1")
    return data, root / "out", succeed("run", TINY, "--data", data, "--out", root / "out", *budget).err


@pytest.mark.slow
def test_check_and_run_warn_of_a_flaw_once(flawed):
    data, _, said = flawed
    checked = succeed("data", "check", data, "--json")
    assert checked.err == f"Warning: {json.loads(checked.out)['warnings'][0]}\n"
    line = "Warning: No held-out image, and so no score, for 1 of 4 classes"
    assert checked.err.startswith(line)
    assert said.count(line) == 1


def test_check_and_run_refuse_a_leak(tmp_path):
    data = layouts.folders(tmp_path / "data", Pictures(made_up().train, made_up().train[:4]))
    run = ("run", TINY, "--data", data, "--out", tmp_path / "out", "--set", "batch_size=4")
    for command in (("data", "check", data), run):
        assert "4 of 4 held-out images (100%) are also training images" in refused(*command)
    shutil.rmtree(data / "val")
    assert "2 images, 20% of each class" in succeed("data", "check", data).out


@pytest.mark.slow
def test_a_run_stores_a_latin1_class_spelt_out(flawed):
    assert results(flawed[1])[0]["spec"]["data"]["classes"][0] == "caf\\xe9"


@pytest.mark.slow
def test_a_run_that_recorded_cra_is_scored_on_crab(flawed, tmp_path):
    data, out, _ = flawed
    folder = shutil.copytree(run_folders(out)[0], tmp_path / run_folders(out)[0].name)
    for record in folder.glob("*.json"):
        write(record, record.read_text().replace('"crab"', '"cra"'))
    assert '"cra"' in (folder / "result.json").read_text()
    scored = json.loads(succeed("eval", folder, "--data", data, "--json").out)
    assert (scored["top1"], scored["class_order"]) == (results(out)[0]["top1"], "names")


@pytest.mark.parametrize("layout", [layouts.folders, layouts.text_parquet, layouts.saved_to_disk])
def test_a_folder_with_a_latin1_name_is_checked_and_packed(tmp_path, layout):
    source, out = layout(tmp_path / LATIN1, made_up()), tmp_path / f"{LATIN1} pack"
    assert "caf\\xe9 pack: 18 images" in succeed("data", "pack", source, "--out", out).out
    found, packed = (json.loads(succeed("data", "check", path, "--json").out) for path in (source, out))
    assert (found["name"], found["fingerprint"]) == ("caf\\xe9", packed["fingerprint"])


def test_a_bad_file_with_a_latin1_name_is_spelt_out(tmp_path):
    root = layouts.folders(tmp_path / "data", made_up((LATIN1, "tea")))
    write(root / "val" / "tea" / f"{LATIN1}.jpg", b"")
    assert "tea/caf\\xe9.jpg: cannot be read" in cli("data", "check", root).out


def test_check_takes_a_held_out_split_alone(tmp_path):
    out = succeed("data", "check", layouts.ilsvrc(tmp_path, Pictures([], made_up().val))).out
    assert "no train split" in out


def test_pack_then_check(tmp_path):
    source = layouts.webdataset(tmp_path / "source", made_up())
    assert "18 images in 2 files" in succeed("data", "pack", source, "--out", tmp_path / "same").out
    succeed("data", "pack", source, "--out", tmp_path / "small", "--resize", 16, "--workers", 2)
    before, same, small = (
        json.loads(succeed("data", "check", tmp_path / name, "--json").out)
        for name in ("source", "same", "small")
    )
    assert before["fingerprint"] == same["fingerprint"] != small["fingerprint"]
    assert (same["resized_to"], small["resized_to"]) == (None, 16)


def test_packing_nothing_leaves_nothing(tmp_path):
    assert "does not exist" in refused("data", "pack", tmp_path / "absent", "--out", tmp_path / "pack")
    assert not list(tmp_path.iterdir())


CONTENT = b"stands in for the archive" * 1000


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file behind a loopback server that takes the place of CIFAR's host."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def copyfile(self, source, outputfile):
            # The client hangs up on a file that is too long, and the traceback would join its stderr.
            with suppress(ConnectionError):
                super().copyfile(source, outputfile)

    file = write(tmp_path / "served" / "cifar-100-python.tar.gz", CONTENT)
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=file.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        archive = download.Archive(url, len(CONTENT), hashlib.sha256(CONTENT).hexdigest())
        monkeypatch.setitem(download.ARCHIVES, "cifar100", archive)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        server.shutdown()


def test_download_fetches_once(served, tmp_path):
    target = tmp_path / "data" / served.name
    assert succeed("data", "download", "cifar100", "--out", target.parent).out == f"{target}\n"
    assert target.read_bytes() == CONTENT
    served.unlink()
    assert succeed("data", "download", "cifar100", "--out", target.parent).out == f"{target}\n"
    write(target, "something else")
    assert "wrong checksum" in refused("data", "download", "cifar100", "--out", target.parent)


def test_download_from_a_mirror(served, tmp_path):
    served.rename(served.with_name("mirror"))
    url = download.ARCHIVES["cifar100"].url.replace(served.name, "mirror")
    assert "404" in refused("data", "download", "cifar100", "--out", tmp_path)
    succeed("data", "download", "cifar100", "--out", tmp_path, "--url", url)
    assert (tmp_path / served.name).read_bytes() == CONTENT


@pytest.mark.parametrize(
    "content", [CONTENT[:-1], CONTENT.upper(), CONTENT * 99], ids=["cut", "altered", "long"]
)
def test_a_wrong_download_is_not_kept(served, tmp_path, content):
    write(served, content)
    assert "wrong checksum" in refused("data", "download", "cifar100", "--out", tmp_path / "data")
    assert not list((tmp_path / "data").iterdir())


def test_download_names_its_choices(served):
    assert "Choose from: cifar100" in refused("data", "download", "imagenet")
