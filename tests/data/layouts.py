"""Write the same images in each layout, as that layout's own publisher does."""

import io
import json
import pickle
import tarfile
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import savemat

from dccbench.data.classes import imagenet_names
from tests.support import SHARED

# Tench, then the two classes that ImageNet calls crane.
IDS = ("n01440764", "n02012849", "n03126707")


@dataclass
class Pictures:
    """Each split is a list of (class name, file content)."""

    train: list
    val: list

    @property
    def classes(self):
        return sorted({name for name, _ in self.train + self.val})

    def splits(self, held_out="val"):
        return [(name, rows) for name, rows in (("train", self.train), (held_out, self.val)) if rows]


def encode(image, kind="JPEG", **options):
    content = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(content, kind, **options)
    return content.getvalue()


def picture(seed, width=40, height=30):
    """Smooth colours, which survive JPEG and resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def made_up(classes=IDS, train=12, val=6, kind="JPEG"):
    """Images of several sizes, with the classes interleaved and out of order."""
    rows = [
        (classes[-1 - n % len(classes)], encode(picture(n, 40 + 8 * (n % 2), 30 + n % 5), kind))
        for n in range(train + val)
    ]
    return Pictures(rows[:train], rows[train:])


def real_photos():
    files = sorted((SHARED / "data" / "imagenet-sample").glob("*.JPEG"))
    return [(file.name[:9], file.read_bytes()) for file in files]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tar_bytes(members, mode="w", kind=tarfile.GNU_FORMAT):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode, format=kind) as archive:
        for name, member in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(member), 1.5 if kind == tarfile.PAX_FORMAT else 1
            archive.addfile(info, io.BytesIO(member))
    return content.getvalue()


def val_name(index):
    return f"ILSVRC2012_val_{index + 1:08}"


def folders(root, pictures, held_out="val"):
    for split, rows in pictures.splits(held_out):
        for index, (name, content) in enumerate(rows):
            write(root / split / name / f"{index}.JPEG", content)
    return root


def tiny_imagenet(root, pictures):
    for index, (name, content) in enumerate(pictures.train):
        write(root / "train" / name / "images" / f"{name}_{index}.JPEG", content)
        write(root / "train" / name / f"{name}_boxes.txt", f"{name}_{index}.JPEG\t0\t0\t9\t9\n")
    for index, (_, content) in enumerate(pictures.val):
        write(root / "val" / "images" / f"val_{index}.JPEG", content)
    write(root / "test" / "images" / "test_0.JPEG", pictures.val[0][1])
    rows = [f"val_{index}.JPEG\t{name}\t0\t32\t44\t62\n" for index, (name, _) in enumerate(pictures.val)]
    write(root / "val" / "val_annotations.txt", "".join(rows))
    return root


def kaggle(root, pictures):
    images = folders(root / "ILSVRC" / "Data" / "CLS-LOC", Pictures(pictures.train, []))
    for index, (_, content) in enumerate(pictures.val):
        write(images / "val" / f"{val_name(index)}.JPEG", content)
    write(images / "test" / "ILSVRC2012_test_00000001.JPEG", pictures.val[0][1])
    rows = [
        f"{val_name(n)},{name} 85 1 499 272 {name} 1 2 3 4 \n" for n, (name, _) in enumerate(pictures.val)
    ]
    write(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(reversed(rows)))
    return root


def devkit(root, pictures):
    """The devkit numbers its classes from 1, in an order of its own, and lists their ancestors too."""
    order = pictures.classes[1:] + pictures.classes[:1]
    fields = [(name, "O") for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    rows = [(number, name, "words", "gloss", 0) for number, name in enumerate(order, 1)]
    rows.append((len(rows) + 1, "n00001740", "entity", "gloss", 2))
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array(rows, dtype=fields).reshape(-1, 1)})
    truth = "".join(f"{order.index(name) + 1}\n" for name, _ in pictures.val).encode()
    members = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    named = [(f"ILSVRC2012_devkit_t12/data/{name}", content) for name, content in members.items()]
    write(root / "ILSVRC2012_devkit_t12.tar.gz", tar_bytes(named, "w:gz"))


def ilsvrc(root, pictures):
    def class_tar(wanted):
        return tar_bytes(
            (f"{name}_{n}.JPEG", content)
            for n, (name, content) in enumerate(pictures.train)
            if name == wanted
        )

    if names := dict.fromkeys(name for name, _ in pictures.train):
        write(root / "ILSVRC2012_img_train.tar", tar_bytes((f"{n}.tar", class_tar(n)) for n in names))
    val = [(f"{val_name(index)}.JPEG", content) for index, (_, content) in enumerate(pictures.val)]
    write(root / "ILSVRC2012_img_val.tar", tar_bytes(reversed(val)))
    devkit(root, pictures)
    return root


def flat_with_devkit(root, pictures):
    folders(root, Pictures(pictures.train, []))
    for index, (_, content) in enumerate(pictures.val):
        write(root / "val" / f"{val_name(index)}.JPEG", content)
    devkit(root, pictures)
    return root


def hub_table(contents, labels, names):
    features = {"image": {"_type": "Image"}, "label": {"names": list(names), "_type": "ClassLabel"}}
    images = pa.array(
        [{"bytes": content, "path": "x.JPEG"} for content in contents],
        pa.struct([("bytes", pa.binary()), ("path", pa.string())]),
    )
    table = pa.table({"image": images, "label": pa.array(labels, pa.int64()) if names else labels})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return table.replace_schema_metadata(metadata)


def parquet_file(path, contents, labels, names):
    content = io.BytesIO()
    pq.write_table(hub_table(contents, labels, names), content, row_group_size=2)
    write(path, content.getvalue())


def text_parquet(root, pictures):
    for split, rows in pictures.splits():
        names, contents = zip(*rows, strict=True)
        labels = pa.array(names).dictionary_encode() if split == "val" else pa.array(names)
        parquet_file(root / f"{split}.parquet", contents, labels, ())
    return root


def saved_to_disk(root, pictures):
    order = pictures.classes[::-1]
    for split, rows in pictures.splits("validation"):
        for shard in range(2):
            names, contents = zip(*rows[shard::2], strict=True)
            table, content = hub_table(contents, list(map(order.index, names)), order), io.BytesIO()
            with pa.ipc.new_stream(content, table.schema) as writer:
                writer.write_table(table, max_chunksize=2)
            write(root / split / f"data-{shard:05}-of-00002.arrow", content.getvalue())
        write(root / split / "cache-5f3a.arrow", content.getvalue())
        write(root / split / "state.json", "{}")
    write(root / "dataset_dict.json", "{}")
    return root


def metadata_csv(root, pictures):
    for split, rows in pictures.splits():
        for index, (_, content) in enumerate(rows):
            write(root / split / f"{index}.JPEG", content)
        lines = [f"{index}.JPEG,{name}\n" for index, (name, _) in enumerate(rows)]
        write(root / split / "metadata.csv", "file_name,label\n" + "".join(reversed(lines)))
    return root


def metadata_jsonl(root, pictures):
    """One file lists both splits."""
    lines = []
    for split, rows in pictures.splits():
        for index, (name, content) in enumerate(rows):
            file = write(root / split / "images" / f"{index}.JPEG", content).relative_to(root)
            lines.append(json.dumps({"label": name, "file_name": str(file)}) + "\n")
    write(root / "metadata.jsonl", "".join(lines))
    return root


def parquet(root, pictures, order=None, names=None):
    """By default as the Hub's ImageNet: readable names, and a test split labelled -1."""
    if order is None:
        order = list(imagenet_names())
        names = [name + "2" * (key == "n03126707") for key, name in imagenet_names().items()]
    for split, rows in pictures.splits("validation"):
        for shard in range(2):
            labels = [order.index(name) for name, _ in rows[shard::2]]
            path = root / "data" / f"{split}-{shard:05}-of-00002.parquet"
            parquet_file(path, [content for _, content in rows[shard::2]], labels, names or order)
    parquet_file(root / "data" / "test-00000-of-00001.parquet", [pictures.val[0][1]], [-1], names or order)
    return root


def webdataset(root, pictures, prefix="imagenet1k", order=None):
    """By default as timm's ImageNet shards."""
    order, splits = order or list(imagenet_names()), {}
    for split, rows in pictures.splits("validation"):
        splits[split] = {"filenames": [f"{prefix}-{split}-{shard:04}.tar" for shard in range(3)]}
        for shard, file in enumerate(splits[split]["filenames"]):
            members = []
            for index, (name, content) in list(enumerate(rows))[shard::3]:
                key, label = f"{name}_{index}" if split == "train" else val_name(index), order.index(name)
                members += [(f"{key}.cls", str(label).encode()), (f"{key}.jpg", content)]
                members.append((f"{key}.json", json.dumps({"label": label}).encode()))
            write(root / file, tar_bytes(members, kind=tarfile.PAX_FORMAT))
    write(root / "_info.json", json.dumps({"splits": splits}))
    return root


def packed(root, pictures):
    from dccbench.data.pack import pack

    pack(str(parquet(root / "source", pictures)), root / "pack", None, 2, lambda done, total: None)
    return root / "pack"


def as_version_1(pack):
    """Leave a pack as the first release wrote it, with no stored order and no test split."""
    keys = ("resized_to", "source_stamp", "train", "held_out", "classes")
    manifest = json.loads((pack / "pack.json").read_text())
    write(pack / "pack.json", json.dumps({"format_version": 1} | {key: manifest[key] for key in keys}))
    for file in pack.glob("test-*"):
        file.unlink()


IMAGENET_LAYOUTS = (
    folders,
    tiny_imagenet,
    kaggle,
    flat_with_devkit,
    ilsvrc,
    parquet,
    webdataset,
    packed,
    saved_to_disk,
)
# Their training labels are read even for eval, since nothing else lists the classes.
TEXT_LAYOUTS = (text_parquet, metadata_csv, metadata_jsonl)


def python2_pickle(values):
    """Protocol 2 as Python 2 wrote it, where text and bytes were one type."""

    class Pickler(pickle._Pickler):
        def save_string(self, value):
            raw = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + len(raw).to_bytes(4, "little") + raw)

        dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}

    content = io.BytesIO()
    Pickler(content, protocol=2).dump(values)
    return content.getvalue().replace(b"numpy._core", b"numpy.core")


def cifar100_files(train, test, classes, binary, dump=python2_pickle):
    """`train` and `test` have pixels (N, 32, 32, 3) and labels."""
    files = {}
    for name, split in (("train", train), ("test", test)):
        planes, fine = split.pixels.transpose(0, 3, 1, 2).reshape(-1, 3072), split.labels
        if binary:
            labels = np.stack([fine // 5, fine], axis=1).astype(np.uint8)
            files[f"{name}.bin"] = np.hstack([labels, planes]).tobytes()
        else:
            files[name] = dump(
                {"data": planes, "fine_labels": fine.tolist(), "coarse_labels": [0] * len(fine)}
            )
    if binary:
        return files | {"fine_label_names.txt": "\n".join([*classes, "", ""]).encode()}
    return files | {"meta": dump({"fine_label_names": list(classes), "coarse_label_names": ["all"]})}
