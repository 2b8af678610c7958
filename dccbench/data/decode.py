"""Turn an image file's bytes into RGB pixels, by its content and never its name."""

import io
import re
import struct
import sys
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

MAX_PIXELS = 80_000_000
# Evaluation enlarges the short side, which would turn a thread of pixels into gigabytes.
MAX_ASPECT_RATIO = 1_000
MAX_FILE_BYTES = 2**28

Image.init()
# Pillow knows more, and hands some, such as EPS, to another program.
_FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
    if name in Image.OPEN
]
_TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS:,} pixels"
_FAULTS = (EOFError, OSError, RuntimeError, SyntaxError, ValueError)
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# What makes an image upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# Pillow warns only above MAX_PIXELS, where the image is refused anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Cameras write faulty EXIF tags, which change no pixel.
warnings.filterwarnings(
    "ignore", "(Possibly c|C)orrupt EXIF|Metadata Warning|Truncated File Read", module="PIL"
)


class BadImageError(Exception):
    """The message is the cause alone. The caller knows the file."""


# A look at a file passes over these. Decoding it reports them.
_ANY_FAULT = (*_FAULTS, BadImageError, Image.DecompressionBombError, struct.error)


class Decoding(NamedTuple):
    """What is decided once for a whole data set."""

    upright: bool = True
    # How many bits of a 16-bit sample it uses. None where it is not known to have such files.
    bits: int | None = None


def decode(content: bytes, decoding: Decoding | None = None) -> Image.Image:
    """Return the image with 8 bits a colour. With no `decoding`, the file is a data set of its own."""
    upright, bits = decoding or Decoding(bits=bits_used(content))
    try:
        image = _open(content)
        turn = _turn(image) if upright else None
        if isinstance(image, TiffImageFile):
            _check_tiff(image, content)
        image.info.pop("transparency", None)  # it changes no colour, and makes Pillow warn
        rgb = _with_8_bits(image, content, bits).convert("RGB")
        if rgb.getcolors(1):
            rgb = drawing_in_alpha(content) or rgb
    except UnidentifiedImageError:
        if content.startswith(_TIFF_MARKS):
            raise BadImageError("a TIFF that is damaged, or has more bands than grey or RGB") from None
        raise BadImageError("not a known image format" if content else "it is empty") from None
    except Image.DecompressionBombError:
        raise BadImageError(_TOO_MANY_PIXELS) from None
    except _FAULTS as error:
        raise BadImageError(error) from None
    return rgb if turn is None else rgb.transpose(turn)


def _open(content: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    _check_size(*image.size)
    return image


def _check_tiff(image: TiffImageFile, content: bytes) -> None:
    """Pillow reads one page and drops further bands, and in scientific images those hold data."""
    tags, bands = image.tag_v2, image.getbands()
    count, is_deep = tags.get(ExifTags.Base.SamplesPerPixel, 1), _is_deep(image)
    if is_deep and count > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise BadImageError("its 16-bit bands are stored apart, and only interleaved ones are read")
    if image.is_animated:
        size = image.size
        for page in range(1, image.n_frames):
            image.seek(page)
            if image.size == size:  # a smaller page is a preview
                raise BadImageError(f"it has {image.n_frames} pages, and a model takes one grey or RGB image")
        image.seek(0)
    # Writers mark any fourth band as alpha, near infrared too. A true mask is all or nothing.
    has_data_as_alpha = bands[-1] == "A" and any(_open(content).getchannel("A").histogram()[1:255])
    if count > len(bands) or has_data_as_alpha:
        raise BadImageError(f"it has {count} bands, and a model takes one grey or RGB image")


def drawing_in_alpha(content: bytes) -> Image.Image | None:
    """As in timm, alpha is dropped. Where that would leave one flat colour, return the picture on paper."""
    with suppress(*_ANY_FAULT):
        if (image := _open(content)).has_transparency_data and not image.mode.startswith("I"):
            rgba = image.convert("RGBA")
            if rgba.convert("RGB").getcolors(1) and not rgba.getcolors(1):
                paper = "black" if np.asarray(rgba)[0, 0, :3].mean() > 127 else "white"
                return Image.alpha_composite(Image.new("RGBA", image.size, paper), rgba).convert("RGB")
    return None


def _is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether the file has 16 bits a sample. Pillow's mode shows that only for grey."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return True
    if isinstance(image, TiffImageFile):
        return image.mode != "I" and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _with_8_bits(image: ImageFile.ImageFile, content: bytes, bits: int | None) -> Image.Image:
    if not _is_deep(image):
        if image.mode in ("I", "F"):
            raise BadImageError("its pixels are signed or of 32 bits, so black and white are unknown")
        return image
    # The data set's scale came from a sample that missed this file. Unscaled, it would be nearly black.
    if not bits and bits_used(content) < 16:
        raise BadImageError("it has 16 bits a sample, unlike nearly all the others, so its scale is unknown")
    bits = bits or 16
    if image.mode.startswith("I"):
        samples = np.asarray(image)
    elif bits == 16:
        return image  # of colour, Pillow keeps the high byte
    else:
        samples = np.asarray(image.convert("RGB"), np.uint16) << 8 | np.asarray(_low_bytes(content))
    return Image.fromarray(np.minimum(samples >> (bits - 8), 255).astype(np.uint8))


def _low_bytes(content: bytes) -> Image.Image:
    """Told the other byte order, Pillow keeps the other byte of each 16-bit colour."""

    def swapped(arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return swapped(arguments[0]), *arguments[1:]
        return re.sub("(?<=;16)[BLN]", lambda order: _OTHER_BYTE_ORDER[order[0]], arguments)

    image = _open(content)
    image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
    return image.convert("RGB")


def bits_used(content: bytes) -> int:
    """Return the fewest of 8, 10, 12, 14 and 16 bits that hold a 16-bit file's samples, or 0 for another."""
    try:
        if not _is_deep(_open(content)):
            return 0
        high_bits = int(np.asarray(decode(content, Decoding(bits=16))).max()).bit_length()
    except _ANY_FAULT:
        return 0
    return 8 + high_bits + high_bits % 2


def upright_turn(content: bytes) -> Image.Transpose | None:
    """Return what the file's EXIF orientation asks of `decode`. Only the header is read."""
    try:
        return _turn(_open(content))
    except _ANY_FAULT:
        return None


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        # Pillow turns a TIFF itself. PNG's own method would decode the image.
        tags = {} if image.format == "TIFF" else Image.Image.getexif(image)
        return _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
    except _ANY_FAULT:
        return None


def plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """Return the width and height of a JPEG that `decode_jpeg` reads as Pillow does, or else None."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
    except (KeyError, ValueError):
        return None
    _check_size(width, height)
    return (width, height) if colours in ("YCbCr", "Gray") else None


def decode_jpeg(content: bytes, width: int, height: int) -> NDArray[np.uint8] | None:
    """Decode at the smallest scale that gives this size. None leaves an irregular file to Pillow."""
    try:
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(content, min_width=width, min_height=height)
    except ValueError:
        return None
    return pixels


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImageError(f"{width}×{height} is {_TOO_MANY_PIXELS}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadImageError(f"{width}×{height} is over the limit of {MAX_ASPECT_RATIO:,} to 1")
