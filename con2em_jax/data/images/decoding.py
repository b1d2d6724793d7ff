"""From an image file to its RGB picture, and to the copy that stands in for a file that is slow to decode.

tfds's own decoders get palettes, CMYK and 16 bits wrong.
"""

import contextlib
import hashlib
import io
import threading
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from con2em_jax.data.images import formats, levels
from con2em_jax.data.images.levels import Scan
from con2em_jax.data.images.reading import Convention, Reading
from con2em_jax.data.images.remarks import Remark, several_frames
from con2em_jax.data.images.scales import Extent, scale_for

_HUGE, _ONE_AT_A_TIME = 25 * 10**6, threading.Lock()  # so that memory doesn't grow with the number of workers
_FLAT = 4  # a picture whose range in each channel is narrower, of 255, is all one colour
_CLIPPED = 0.1  # the share of the pixels that may lie outside a fixed scale
_END_OF_JPEG = b"\xff\xd9"


class Loaded(NamedTuple):
    """A decoded picture, with what was noticed about it."""

    image: Image.Image  # in RGB, as it comes out of a prepared data set
    stand_in: bytes | None  # a file that decodes to it, if one had to be made
    remarks: list[Remark]
    extent: Extent | None = None  # of a deep picture

    def pixels_alone(self) -> bytes:
        """Returns a file of the picture without any tags, which may name a person or a place."""
        return self.stand_in or _saved(self.image.copy(), "PNG", compress_level=1)


def load(source: IO[bytes] | Image.Image, reading: Reading) -> Loaded:
    """Decodes a user's image, for training and prediction alike. Decoders raise errors of many kinds."""
    try:
        return _load(source, reading)
    except OSError:
        if not reading.is_of_benchmark or isinstance(source, Image.Image):
            raise
    # DomainBed reads a JPEG as far as it goes. Leaving one out of a benchmark would change its whole split.
    source.seek(0)
    ended = source.read() + _END_OF_JPEG
    loaded = _load(io.BytesIO(ended), reading)
    return Loaded(loaded.image, loaded.stand_in or ended, [Remark("cut_short")])


def decode(kept: bytes, rule: Convention = Convention.VIEWER) -> Image.Image:
    """Decodes what the cache keeps of a picture: a stand-in, or a file that needs none."""
    return _in_rgb(formats.open_with_pillow(io.BytesIO(kept)), rule)


def digest(image: Image.Image) -> str:
    """Hashes the pixels, so that a picture has one digest whatever its file's name and format."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:16]


def reason(error: Exception) -> str:
    """Says on one line why `load` failed."""
    if "truncated" in str(error):
        return "cut short"
    return getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)


def _load(source: IO[bytes] | Image.Image, reading: Reading) -> Loaded:
    side, stand_in, held = reading.shrink_side, None, contextlib.ExitStack()

    def reserve(pixels: int) -> None:
        if pixels > _HUGE:
            held.enter_context(_ONE_AT_A_TIME)

    scan: Scan | None
    with held:
        opened, remarks = _open(source, reading, reserve)
        if not isinstance(opened, Scan):
            reserve(opened.width * opened.height)
        if reading.minds_channels:
            opened = _thinned(opened, side)
            if not isinstance(opened, Scan) and formats.has_fourth_band(opened):
                opened, remarks = opened.convert("RGB"), [*remarks, Remark("unused", "1 of 4 channels")]
        if isinstance(opened, Scan):
            is_large, scan = 0 < side < min(opened.levels.shape[:2]), opened
        else:
            if is_large := 0 < side < min(opened.size):
                opened.draft(None, (side, side))
            scan = Scan(np.asarray(opened)) if levels.is_deep(opened) else None

        extent = levels.extent_of(scan) if scan else None
        scale = scale_for(extent, reading.scales) if extent else None
        shown_range = (scale.black, scale.white) if scale else reading.pixel_range
        if isinstance(opened, Scan):
            image = _shown_scan(opened, shown_range)
        else:
            image = _in_rgb(opened, reading.rule, shown_range)
        if scan and extent and reading.scales and not scale:
            remarks.append(Remark("other_scale", _describe_range(scan.levels)))
        is_faint_by_design = scale is not None and (scale.tells_class or scale.in_hounsfield)
        remarks += _contrast_remarks(image, scan.levels if scan and not is_faint_by_design else None, reading)

        if is_large:
            width, height = (round(length * side / min(image.size)) for length in image.size)
            image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
            stand_in = _saved(image, "JPEG", quality=95, subsampling=0, comment=b"")
            image = decode(stand_in)
    return Loaded(image, stand_in, remarks, extent)


def _open(
    source: IO[bytes] | Image.Image, reading: Reading, reserve: Callable[[int], None]
) -> tuple[Image.Image | Scan, list[Remark]]:
    """Opens a file, or copies the frame of a Pillow image that its owner has turned to."""
    if isinstance(source, Image.Image):
        is_cut = reading.rule == Convention.VIEWER and formats.is_cut_to_8_bits(source)
        return source.copy(), [Remark("cut_to_8_bits")] if is_cut else []

    frames, unused = formats.passed_over_by_pillow(source)
    if reading.rule == Convention.VIEWER:
        opened = formats.open_any(source, reserve, reading)
    else:
        opened = formats.open_with_pillow(source)
    if isinstance(opened, Scan):
        frames, unused = opened.frames, opened.unused
    if frames > 1 and not reading.takes_first_frame:
        raise several_frames(frames)
    return opened, [Remark("unused", unused)] if unused else []


def _thinned(opened: Image.Image | Scan, side: int) -> Image.Image | Scan:
    """Keeps every few rows and columns of a huge deep picture, since scaling takes several copies of it in floats."""
    height, width = opened.levels.shape[:2] if isinstance(opened, Scan) else opened.size[::-1]
    step = min(height, width) // (4 * side) if side and height * width > _HUGE else 1
    if step > 1 and isinstance(opened, Scan) and opened.opacity is None:
        return opened._replace(levels=opened.levels[::step, ::step].copy())
    if step > 1 and not isinstance(opened, Scan) and levels.is_deep(opened):
        return opened.resize((width // step, height // step), Image.Resampling.NEAREST)
    return opened


def _shown_scan(scan: Scan, pixel_range: levels.Range | None) -> Image.Image:
    image = levels.in_8_bits(scan, pixel_range)
    if scan.opacity is not None:
        image.putalpha(Image.fromarray(scan.opacity))
    image.getexif()[Tag.Orientation] = scan.orientation
    return _in_rgb(image, Convention.VIEWER)


def _in_rgb(image: Image.Image, rule: Convention, pixel_range: levels.Range | None = None) -> Image.Image:
    image.load()
    if rule != Convention.DOMAINBED:
        if image.getexif().get(Tag.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if levels.is_deep(image) and rule == Convention.RELEASE_0_1:
            image = levels.on_the_old_scale(image)
        elif levels.is_deep(image):
            image = levels.in_8_bits(Scan(np.asarray(image)), pixel_range)
        if image.has_transparency_data:
            front = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.new("RGB", front.size, "white")
            image.paste(front, mask=front)
    return image if image.mode == "RGB" else image.convert("RGB")


def _contrast_remarks(image: Image.Image, deep_levels: np.ndarray | None, reading: Reading) -> list[Remark]:
    if deep_levels is not None and reading.rule != Convention.VIEWER:
        white = 65535 if reading.rule == Convention.RELEASE_0_1 and deep_levels.dtype.kind != "f" else 255
        if levels.is_flattened(deep_levels, image) or np.mean((deep_levels < 0) | (deep_levels > white)) > _CLIPPED:
            return [Remark("old_scale", _describe_range(deep_levels))]
    elif deep_levels is not None and deep_levels.dtype != np.uint8 and levels.is_flattened(deep_levels, image):
        return [Remark("faint", _describe_range(deep_levels) if reading.pixel_range else "")]
    return [Remark("flat")] if np.ptp(image.getextrema(), axis=1).max() < _FLAT else []


def _describe_range(deep_levels: np.ndarray) -> str:
    low, high = levels.robust_range(deep_levels)
    return f"levels from {low:.6g} to {high:.6g}"


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.info.clear()  # such as a colour that was transparent in the file
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()
