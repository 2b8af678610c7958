"""A file gives the picture that a viewer shows, or is refused by name."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from dccbench.data import dataset
from dccbench.data.classes import imagenet_names
from dccbench.data.dataset import differences_from_imagenet_validation, open_dataset, open_held_out
from dccbench.data.decode import BadImageError, Decoding, decode, upright_turn
from dccbench.data.framing import CROP_DRAWS, random_resized_crop
from dccbench.data.pack import pack
from dccbench.errors import InputError
from tests.data import layouts
from tests.data.layouts import IDS, Pictures, encode, made_up, picture
from tests.data.test_layouts import contents


def tagged(orientation, kind="JPEG", image=None):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return encode(image or picture(99), kind, exif=tags)


def opened(root, train, val):
    return open_dataset(str(layouts.folders(root, Pictures(train, val))))


def packed(source, out, short_side=None):
    pack(str(source), out, short_side, 1, lambda done, total: None)
    return open_dataset(str(out))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(9))
def test_an_image_is_turned_as_its_tag_says(tmp_path, kind, orientation):
    file = layouts.write(tmp_path / "image", tagged(orientation, kind))
    with Image.open(file) as image:
        assert np.array_equal(decode(file.read_bytes()), ImageOps.exif_transpose(image).convert("RGB"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tags", [b"Exif\0\0", b"Exif\0\0junk" * 9, b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_faulty_tags_are_no_error(tags, kind):
    content = encode(picture(0), kind, exif=tags)
    assert (upright_turn(content), decode(content).size) == (None, (40, 30))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_quick_training_crop_is_upright_too(tmp_path, orientation):
    photo = tagged(orientation, image=picture(1, 400, 240))
    rows = [("a", photo), ("b", encode(decode(photo), "PNG")), ("c", encode(picture(0)))]
    split = open_held_out(str(layouts.folders(tmp_path, Pictures([], rows)))).held_out
    uniform = np.random.default_rng(orientation).random(CROP_DRAWS["random_resized"])
    quick, plain = (random_resized_crop(split, index, 16, 0.3, uniform).float() for index in (0, 1))
    assert (quick - plain).abs().mean() < 4


@pytest.mark.parametrize("one_size", [True, False])
def test_only_data_that_is_now_decoded_differently_gets_a_new_fingerprint(tmp_path, monkeypatch, one_size):
    def fingerprints():
        return {
            name: opened(tmp_path / name, [*rows, ("a", file)], rows[:1]).spec.fingerprint
            for name, file in files.items()
        }

    rows = [("a", encode(picture(n, 30 if one_size else 31 + n, 30))) for n in range(3)]
    shades = np.asarray(picture(5, 30, 30).convert("L"), np.uint16)
    files = {
        "upright": tagged(1, image=picture(5, 30, 30)),
        "16 bits": encode(shades * 257, "PNG"),
        "sideways": tagged(6, image=picture(5, 30, 30)),
        "12 bits": encode(shades * 16, "PNG"),
    }
    now = fingerprints()
    monkeypatch.setattr(dataset, "Decoding", lambda **_: Decoding(upright=False, bits=16))
    assert [now[name] == before for name, before in fingerprints().items()] == [True, True, False, False]


def test_imagenet_is_read_as_stored_and_known_by_its_validation_set(tmp_path, monkeypatch):
    rows = [(name, tagged(6, image=picture(0, 40 + n))) for n, name in enumerate(IDS)]
    root = str(layouts.folders(tmp_path, Pictures([], rows)))
    assert open_held_out(root).held_out.image(0).size == (30, 40)
    assert "3 classes, not 1,000" in differences_from_imagenet_validation(open_held_out(root))
    assert dataset._imagenet().class_names_digest == dataset.digest(tuple(imagenet_names()))
    size = sum(len(file) for _, file in rows)
    facts = {
        "classes": 3,
        "held_out_images": 3,
        "class_names_digest": dataset.digest(IDS),
        "held_out_bytes": size,
    }
    standard = dataset._imagenet().model_copy(update=facts)
    monkeypatch.setattr(dataset, "_imagenet", lambda: standard)
    assert open_held_out(root).held_out.image(0).size == (40, 30)
    assert not differences_from_imagenet_validation(open_held_out(root))
    standard = standard.model_copy(update={"held_out_bytes": 2 * size})
    (difference,) = differences_from_imagenet_validation(open_held_out(root))
    assert difference.startswith("the held-out files take")


def colour_png(samples):
    """Pillow writes no 16-bit colour. Each row is filtered against the one above."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    height, width, _ = samples.shape
    rows = samples.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress(filtered.tobytes()))
        + chunk(b"IEND", b"")
    )


def tiff(samples, order="<", deflate=False, planar=1):
    """A baseline TIFF of one strip, with any bands beyond RGB of no stated meaning."""
    height, width, bands = samples.shape
    strip = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if deflate else strip
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if deflate else 1, 262: 2, 273: 8}
    tags |= {277: bands, 278: height, 279: len(strip), 284: planar} | ({338: 0} if bands > 3 else {})
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return start + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


DEEP_FILES = {
    "grey PNG": lambda samples: encode(samples[..., 0].copy(), "PNG"),
    "grey TIFF": lambda samples: encode(samples[..., 0].copy(), "TIFF"),
    "colour PNG": colour_png,
    "colour TIFF": tiff,
    "big-endian TIFF": lambda samples: tiff(samples, ">"),
    "deflated TIFF": lambda samples: tiff(samples, deflate=True),
}


@pytest.mark.parametrize("kind", DEEP_FILES)
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_files_give_their_8_bit_pictures_at_one_scale(tmp_path, kind, bits):
    bright = np.asarray(picture(0, 8, 6))
    bright = bright[..., :1].repeat(3, 2) if "grey" in kind else bright
    images = [bright | 128, bright // 8]
    deep = [DEEP_FILES[kind](np.rint(image / 255 * (2**bits - 1)).astype(np.uint16)) for image in images]
    found = opened(tmp_path, [("a", deep[0])], [("a", deep[1])])
    assert found.spec.bits == bits
    assert [contents(split) for split in (found.train, found.held_out)] == [
        [(0, image.tobytes())] for image in images
    ]


def grey(value):
    return [("a", encode(np.full((4, 4), value, np.uint16), "PNG"))]


def test_a_dim_held_out_split_keeps_the_scale_of_the_whole(tmp_path):
    opened(tmp_path, grey(4095), grey(800))
    assert open_held_out(str(tmp_path)).held_out.image(0).getpixel((0, 0)) == (50,) * 3


def test_a_rare_16_bit_file_is_scaled_or_refused_but_never_left_black(tmp_path, monkeypatch):
    plain = [("a", encode(np.full((4, 4), n, np.uint8), "PNG")) for n in range(250)]
    rows = [plain[0], *grey(4095), *plain[1:]]
    assert opened(tmp_path, rows, plain[:1]).spec.bits == 12
    monkeypatch.setattr(dataset, "MAX_HASHED_FILES", 2)
    with pytest.raises(InputError, match=r"1\.JPEG: cannot be read \(it has 16 bits a sample, unlike"):
        open_dataset(str(tmp_path))
    assert opened(tmp_path, [plain[0], *grey(65535)], plain[:1]).spec.bits is None
    assert decode(grey(4095)[0][1]).getpixel((0, 0)) == (255,) * 3


def in_alpha(ink, mode="RGBA"):
    drawing = Image.new("RGB", (40, 30), ink)
    drawing.putalpha(picture(0).convert("L"))
    return encode(drawing.convert(mode), "PNG")


@pytest.mark.parametrize(("ink", "mode"), [("black", "RGBA"), ("white", "RGBA"), ("black", "LA")])
def test_a_drawing_in_the_alpha_channel_alone_is_seen(ink, mode):
    alpha = np.asarray(picture(0).convert("L"))
    assert np.array_equal(decode(in_alpha(ink, mode)).convert("L"), alpha if ink == "white" else 255 - alpha)


def test_a_palette_with_one_ink_is_a_drawing_and_other_alpha_is_dropped():
    strokes = Image.frombytes("P", (2, 1), bytes([0, 1]))
    strokes.putpalette(bytes(6))
    assert np.asarray(decode(encode(strokes, "PNG", transparency=0)))[0, :, 0].tolist() == [255, 0]
    cut_out = picture(1)
    cut_out.putalpha(picture(0).convert("L"))
    assert np.array_equal(decode(encode(cut_out, "PNG")), picture(1))


def test_runs_on_drawings_that_were_read_as_blank_are_not_reused(tmp_path, monkeypatch):
    rows = [("a", in_alpha("black")), ("a", encode(picture(0, 9, 9)))]
    now = opened(tmp_path, rows, rows[1:]).spec.fingerprint
    monkeypatch.setattr("dccbench.data.content_order.drawing_in_alpha", lambda content: None)
    assert open_dataset(str(tmp_path)).spec.fingerprint != now


def test_a_pack_gives_its_sources_pictures_even_beside_resized_ones(tmp_path):
    small = [("a", tagged(6, image=picture(1, 9, 6))), ("a", encode(np.full((6, 6), 800, np.uint16), "PNG"))]
    source = opened(tmp_path / "source", [("a", encode(np.full((40, 40), 4000, np.uint16), "PNG"))], small)
    assert packed(tmp_path / "source", tmp_path / "same").spec.fingerprint == source.spec.fingerprint
    resized = packed(tmp_path / "source", tmp_path / "resized", 10)
    assert sorted(contents(resized.held_out)) == sorted(contents(source.held_out))
    assert resized.train.image(0).getpixel((0, 0)) == (250,) * 3


@pytest.mark.parametrize("sideways", [False, True])
def test_packing_again_checks_an_older_releases_resized_pack(tmp_path, monkeypatch, caplog, sideways):
    source = layouts.folders(
        tmp_path / "source", Pictures(made_up().train, [(IDS[0], tagged(1 + 5 * sideways))])
    )
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "Decoding", lambda **_: Decoding(upright=False))
        packed(source, tmp_path / "pack", 10)
    layouts.as_version_1(tmp_path / "pack")
    open_dataset(str(tmp_path / "pack"))
    assert "again to check it" in caplog.text
    caplog.clear()
    if sideways:
        with pytest.raises(InputError, match="an older release decoded differently"):
            packed(source, tmp_path / "pack", 10)
    else:
        packed(source, tmp_path / "pack", 10)
        assert not caplog.text


def with_bands(count, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 256, (6, 8, count)).astype(dtype)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            encode(picture(0).convert("L"), "TIFF", save_all=True, append_images=[picture(1)]),
            "it has 2 pages",
        ),
        (tiff(with_bands(4)), "it has 4 bands"),
        (tiff(with_bands(4, np.uint16)), "it has 4 bands"),
        (encode(with_bands(4), "TIFF"), "it has 4 bands"),
        (encode(with_bands(2), "TIFF"), "it has 2 bands"),
        (tiff(with_bands(13, np.uint16)), "more bands than grey or RGB"),
        (tiff(with_bands(3, np.uint16), planar=2), "bands are stored apart"),
    ],
    ids=["pages", "extra", "deep extra", "as alpha", "grey and alpha", "multispectral", "planar"],
)
def test_a_tiff_with_more_than_a_model_takes_is_refused(content, message):
    with pytest.raises(BadImageError, match=message):
        decode(content)


def test_a_tiffs_preview_mask_or_inks_are_no_further_data():
    image = picture(0)
    with_preview = encode(image, "TIFF", save_all=True, append_images=[picture(0, 8, 6)])
    for content in (with_preview, *(encode(image.convert(mode), "TIFF") for mode in ("RGBA", "CMYK"))):
        assert np.array_equal(decode(content), image)
