"""Opens an image file with the library that reads it rightly. Its content decides, never its name."""

import contextlib
import importlib
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import IO

from PIL import Image, ImageSequence, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from con2em_jax.base.errors import UserError
from con2em_jax.data.images import remarks
from con2em_jax.data.images.levels import Scan, is_deep
from con2em_jax.data.images.reading import Reading

# A JPEG can be decoded at an eighth of its size, so a phone's 200 megapixels cost little.
MAX_PIXELS, MAX_JPEG_PIXELS = 150 * 10**6, 250 * 10**6
_UNSIGNED, _UNCOMPRESSED, _BLACK_IS_ZERO = 1, 1, 1  # values of TIFF tags


class MissingExtraError(UserError):
    """A fact about this machine, so it must never be taken for one about a file."""


def open_with_pillow(file: IO[bytes]) -> Image.Image:
    """Reads the header alone. Raises a `ValueError` for what is no image, or too large a one."""
    start = _start(file)
    if start[4:8] == b"ftyp":
        import pillow_heif  # only now, since it registers itself with Pillow

        pillow_heif.register_heif_opener()
    is_jpeg = start.startswith(b"\xff\xd8\xff")
    try:
        image = JpegImagePlugin.JpegImageFile(file) if is_jpeg else Image.open(file)  # `open` has a lower limit
    except Image.DecompressionBombError:
        raise _too_large(MAX_PIXELS) from None
    except UnidentifiedImageError:
        if is_dicom(start):
            raise ValueError("DICOM, which a model from release 0.1 doesn't read") from None
        raise ValueError("not an image" if start else "empty") from None
    if image.width * image.height > (limit := MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS):
        raise _too_large(limit)
    return image


def open_any(file: IO[bytes], reserve: Callable[[int], None], reading: Reading) -> Image.Image | Scan:
    """Opens a file with Pillow where that is right. `reserve` hears of a scan's pixel count before it is decoded."""

    def admit(pixels: int) -> None:
        if pixels > MAX_PIXELS:
            raise _too_large(MAX_PIXELS)
        reserve(pixels)

    start = _start(file)
    if is_dicom(start):  # first, since its preamble may be a TIFF header
        return _medical("DICOM").read_dicom(file, admit, reading)

    if start.startswith(tuple(TiffImagePlugin.PREFIXES)):
        with contextlib.suppress(ValueError):
            if _is_read_rightly(image := open_with_pillow(file)) and not (
                reading.minds_channels and _has_stains(image)
            ):
                return image
        offset_of_tags = start[8:16] if b"+" in start[2:4] else start[4:8]  # the first is BigTIFF's
        if int.from_bytes(offset_of_tags, "little" if start.startswith(b"II") else "big") >= file.seek(0, os.SEEK_END):
            raise ValueError("cut short")  # which no library can mend
        file.seek(0)
        return _medical("this kind of TIFF").read_tiff(file, admit, reading)

    image = open_with_pillow(file)
    if not is_cut_to_8_bits(image):
        return image
    admit(image.width * image.height)
    orientation = image.getexif().get(Tag.Orientation, 1)
    file.seek(0)
    return _medical("a colour PNG of 16 bits").read_png(file, orientation)


def patient_of(file: IO[bytes]) -> str:
    """Returns a DICOM file's PatientID, or an empty string."""
    return str(_medical("DICOM").dicom_header(file).get("PatientID", "")) if is_dicom(_start(file)) else ""


def has_fourth_band(image: Image.Image) -> bool:
    """Tells whether a TIFF's alpha is really a band, such as infrared. Opacity is mostly full or none."""
    if image.format != "TIFF" or image.mode != "RGBA":
        return False
    counts = image.getchannel("A").histogram()
    return counts[0] + counts[255] < sum(counts) / 2


def is_cut_to_8_bits(image: Image.Image) -> bool:
    """Tells whether Pillow keeps only the upper half of 16-bit colours. Of a PNG, ask before it is loaded."""
    if is_deep(image):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return max(image.tag_v2.get(Tag.BitsPerSample, [1])) > 8
    return image.format == "PNG" and any(";16" in tile.args for tile in getattr(image, "tile", ()))


def passed_over_by_pillow(file: IO[bytes]) -> tuple[int, str]:
    """Returns the number of frames, and words for the pages, frames and channels that Pillow passes over.

    Thumbnails and a pyramid's smaller pages are no frames. Nor are the pictures that a phone adds to its main one.
    """
    frames, unused = 1, []
    with contextlib.suppress(Exception):  # damage beyond the first picture doesn't spoil it
        image = open_with_pillow(file)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            size, channels = image.size, image.tag_v2.get(Tag.SamplesPerPixel, 1)
            unused.append(remarks.unused(len(image.getbands()), channels, "channels"))
            frames = sum(page.size == size for page in ImageSequence.Iterator(image))
            unused.append(remarks.unused(1, frames, "pages"))
        else:
            count = getattr(image, "n_frames", 1)
            frames = 1 if image.format == "HEIF" else count
            unused.append(remarks.unused(1, count, "frames"))
    return frames, " and ".join(filter(None, unused))


def _is_read_rightly(tiff: Image.Image) -> bool:
    assert isinstance(tiff, TiffImagePlugin.TiffImageFile)
    tags = tiff.tag_v2
    bits, is_unsigned = max(tags.get(Tag.BitsPerSample, [1])), tags.get(Tag.SampleFormat, [_UNSIGNED])[0] == _UNSIGNED
    if bits <= 8:
        return is_unsigned
    if tags.get(Tag.SamplesPerPixel, 1) > 1 or tags.get(Tag.PhotometricInterpretation) != _BLACK_IS_ZERO:
        return False
    if is_unsigned:
        return bits <= 16  # it takes 32 bits as signed
    return tags.prefix == b"II" or tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED  # or it swaps bytes twice


def _has_stains(tiff: Image.Image) -> bool:
    """Tells whether ImageJ or OME says that the pages are channels."""
    description = str(tiff.getexif().get(Tag.ImageDescription, ""))
    return len(tiff.getbands()) == 1 and bool(re.search(r'(\nchannels=|SizeC=")([2-9]|\d\d)', description))


def _medical(what: str) -> ModuleType:
    try:
        return importlib.import_module("con2em_jax.data.images.medical")
    except ImportError as error:
        raise MissingExtraError(
            f"Reading {what} takes the extra `medical` ({error}). In your clone, run: pip install '.[medical]'"
        ) from error


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(132)
    file.seek(0)
    return start


def is_dicom(start: bytes) -> bool:
    """Tells by a file's first 132 bytes."""
    return start[128:132] == b"DICM"


def _too_large(limit: int) -> ValueError:
    return ValueError(f"more than the limit of {limit // 10**6} megapixels; save a smaller copy")
