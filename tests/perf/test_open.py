"""Time and memory to open a source with as many entries as ImageNet, and with a tenth as many.

The images are tiny JPEGs, so the figures are the cost of the entries, not of a disk. Each measurement
runs in a fresh process. Linux only, since memory is read from /proc.
"""

import io
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

HELD_OUT_SHARE = 50_000 / 1_281_167
SHARD_IMAGES = 1_252  # as in timm's shards
BATCH = 1024
NAMELESS_HEADER = tarfile.TarInfo("").tobuf(tarfile.GNU_FORMAT)


def tar_entry(name, content):
    """tarfile would take minutes over these millions of headers."""
    header = bytearray(NAMELESS_HEADER)
    header[: len(name)] = name.encode()
    header[124:135], header[148:156] = b"%011o" % len(content), b" " * 8
    header[148:155] = b"%06o\0" % sum(header.rstrip(b"\0"))
    return header + content + bytes(-len(content) % 512)


def write_tar(file, members):
    file.writelines(tar_entry(*member) for member in members)
    file.write(bytes(1024))


def make_rows(count):
    """A few sizes of file, so that nearly all tie with another and have to be hashed: the worst case."""
    from dccbench.data.classes import imagenet_names
    from tests.data.layouts import encode, picture

    ids = list(imagenet_names())
    # Shapes differ, as ImageNet's do. A held-out split of one shape would be decoded whole.
    images = [encode(picture(seed, 8, 7 + seed % 2), optimize=True) for seed in range(997)]
    return [(ids[index % 1000], images[index % 997]) for index in range(count)]


def write_ilsvrc(root, train, val):
    from tests.data import layouts

    layouts.ilsvrc(root, layouts.Pictures([], val))

    def class_tar(rows):
        content = io.BytesIO()
        write_tar(content, ((f"{name}_{n}.JPEG", image) for n, (name, image) in enumerate(rows)))
        return content.getvalue()

    with (root / "ILSVRC2012_img_train.tar").open("wb") as file:
        write_tar(file, ((f"{train[label][0]}.tar", class_tar(train[label::1000])) for label in range(1000)))


def write_webdataset(root, train, val):
    root.mkdir()
    for split, rows in (("train", train), ("validation", val)):
        for shard, start in enumerate(range(0, len(rows), SHARD_IMAGES)):
            members = (
                (f"{name}_{index}.{kind}", content)
                for index, (name, image) in enumerate(rows[start : start + SHARD_IMAGES], start)
                for kind, content in (("cls", b"%d" % (index % 1000)), ("jpg", image))
            )
            with (root / f"imagenet1k-{split}-{shard:04}.tar").open("wb") as file:
                write_tar(file, members)


def write_pack(root, source):
    """The real packer, spared the threads and the decoding that checks each image."""
    from dccbench.data import pack

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pack, "_file_to_store", lambda split, short_side, index: split.encoded(index))
        patch.setattr(pack, "ThreadPoolExecutor", lambda workers: nullcontext(SimpleNamespace(map=map)))
        pack.pack(str(source), root, None, 1, lambda done, total: None)


def in_fresh_process(task, root, cache):
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, __file__, task, root], env=environment, capture_output=True, check=True
    )
    return json.loads(done.stdout)


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("count", "reading"), [(128_117, "epochs"), (1_281_167, "workers")], ids=["tenth", "full"]
)
def test_open(scratch, count, reading):
    train, val = make_rows(count), make_rows(round(count * HELD_OUT_SHARE))
    write_ilsvrc(scratch / "ilsvrc", train, val)
    write_webdataset(scratch / "webdataset", train, val)
    write_pack(scratch / "pack", scratch / "ilsvrc")
    fingerprints = set()
    print()
    for layout in ("pack", "ilsvrc", "webdataset"):
        for turn in ("first", "later"):
            found = in_fresh_process("open", scratch / layout, scratch / "cache")
            assert found.pop("images") == count
            fingerprints.add(found.pop("fingerprint"))
            print(f"{count:,} {layout}, {turn} open: {found}")
    assert len(fingerprints) == 1
    for line in in_fresh_process(reading, scratch / "pack", scratch / "cache"):
        print(f"{count:,} pack, {line}")


def memory_mib(process, file, *keys):
    lines = Path(f"/proc/{process}/{file}").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(keys)) // 1024


def measure_open(root):
    cpu, wall = time.process_time(), time.monotonic()
    from dccbench.data.dataset import open_dataset

    spec = open_dataset(root).spec
    return {
        "cpu_s": round(time.process_time() - cpu, 1),
        "wall_s": round(time.monotonic() - wall, 1),
        "peak_mib": memory_mib("self", "status", "VmHWM"),
        "images": spec.train_images,
        "fingerprint": spec.fingerprint,
    }


def measure_reading(root, worker_counts, epochs_to_look_at):
    """Private memory is what a process does not share, so it is what each further worker would add."""
    import torch

    from dccbench.data.dataset import open_dataset
    from dccbench.data.framing import Framing
    from dccbench.data.loader import load

    split, rng, lines = open_dataset(root).train, np.random.default_rng(0), []
    steps = len(split) // BATCH
    looks = [round(epochs * steps) for epochs in epochs_to_look_at]
    for workers in worker_counts:
        orders = (rng.permutation(len(split))[: steps * BATCH].reshape(steps, -1) for _ in itertools.count())
        requests = ((indices, rng.random((BATCH, 22))) for order in orders for indices in order)
        batches = load(split, Framing(8, min_area=0.08), requests, torch.device("cpu"), workers)
        for step in range(1, looks[-1] + 1):
            next(batches)
            if step in looks:
                processes = ["self", *(child.pid for child in multiprocessing.active_children())]
                trainer, *others = (memory_mib(p, "smaps_rollup", "Private_Dirty") for p in processes)
                lines.append(f"epoch {step / steps:.2f}: private MiB, trainer {trainer}, workers {others}")
        batches.close()
    return lines


if __name__ == "__main__":
    tasks = {
        "open": measure_open,
        "epochs": lambda root: measure_reading(root, [2], [0.1, 1, 2]),
        "workers": lambda root: measure_reading(root, [1, 4], [0.02]),
    }
    print(json.dumps(tasks[sys.argv[1]](sys.argv[2])))
