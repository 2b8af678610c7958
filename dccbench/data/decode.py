"""Turn an image file's bytes into RGB pixels, by its content and never its name."""

import io
import struct
import warnings

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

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
# Pillow warns only above MAX_PIXELS, where the image is refused anyway.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Cameras write faulty EXIF tags, which change no pixel.
warnings.filterwarnings(
    "ignore", "(Possibly c|C)orrupt EXIF|Metadata Warning|Truncated File Read", module="PIL"
)


class BadImageError(Exception):
    """The message is the cause alone. The caller knows the file."""


def decode(content: bytes) -> Image.Image:
    """Decode as timm does: with Pillow, dropping alpha and ignoring the EXIF orientation."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        _check_size(*image.size)
        image.info.pop("transparency", None)  # it changes no colour, and makes Pillow warn
        return _with_8_bits(image).convert("RGB")
    except UnidentifiedImageError:
        raise BadImageError("not a known image format" if content else "it is empty") from None
    except Image.DecompressionBombError:
        raise BadImageError(_TOO_MANY_PIXELS) from None
    except _FAULTS as error:
        raise BadImageError(error) from None


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, but clips deep grey, turning nearly all of it white."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise BadImageError("its pixels are signed or of 32 bits, so black and white are unknown")
    return image


def is_sideways(content: bytes) -> bool:
    """Whether a viewer would turn or flip this image and `decode` does not. Only the header is read."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        # Pillow turns a TIFF itself. PNG's own method would decode the image.
        tags = {} if image.format == "TIFF" else Image.Image.getexif(image)
        return tags.get(ExifTags.Base.Orientation) in range(2, 9)
    except (*_FAULTS, Image.DecompressionBombError, struct.error):
        return False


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
