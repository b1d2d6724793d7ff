"""The files that need the extra `medical`: DICOM, and the TIFF and PNG files that Pillow refuses or misreads.

DICOM's steps are those of the standard's part 3, C.11.
"""

import contextlib
import io
import zlib
from collections.abc import Callable
from typing import IO

import imagecodecs
import numpy as np
import pydicom
import tifffile
from pydicom import pixels, uid
from pydicom.pixels.common import PhotometricInterpretation
from pydicom.pixels.decoders.base import DecodeRunner
from tifffile import PHOTOMETRIC

from con2em_jax.data.images import remarks
from con2em_jax.data.images.levels import Range, Scan, robust_range
from con2em_jax.data.images.reading import Reading

_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_HEADER_BYTES = 2**22
_AIR = -1000  # in Hounsfield units
# Our decoder plugin gives pydicom the compressed forms that Pillow lacks. Its own that reads them all is under the GPL.
_PLUGIN = "con2em"
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_SYNTAXES = (*_JPEG, *_JPEG_LS, *_JPEG_2000)


def read_tiff(file: IO[bytes], admit: Callable[[int], None], reading: Reading) -> Scan:
    """Reads the first page. Its first three channels are red, green and blue, and the first of two is grey."""
    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("a TIFF file without a picture")
        page = tiff.pages.first
        if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            raise ValueError("a deep TIFF that is neither grey nor RGB; save it as one of those")
        if reading.minds_channels and tiff.series[0].axes == "CYX":
            return _stains(tiff.series[0], admit)
        admit(max(page.imagewidth * page.imagelength, page.size // 4))  # many channels count as more pixels
        planes = page.asarray(squeeze=False, maxworkers=1)  # [channels, depth, H, W, 1] or [1, depth, H, W, channels]
        num_pages = page.imagedepth * sum(other.shape == page.shape for other in tiff.pages)
        orientation = int(page.tags.valueof("Orientation", 1))

    channels = np.concatenate(planes[:, 0], axis=-1)
    num_used = 3 if page.samplesperpixel >= 3 else 1
    unused = [remarks.unused(1, num_pages, "pages"), remarks.unused(num_used, page.samplesperpixel, "channels")]
    return Scan(
        channels[..., :3] if num_used == 3 else channels[..., 0],
        window=(0, 2**page.bitspersample - 1) if channels.dtype in (np.uint8, np.bool_) else None,
        inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        frames=num_pages,
        unused=" and ".join(filter(None, unused)),
        orientation=orientation,
    )


def _stains(series: tifffile.TiffPageSeries, admit: Callable[[int], None]) -> Scan:
    """Reads channels that ImageJ or OME keeps as pages. The first three are red, green and blue."""
    admit(series.size // 2)
    planes = series.asarray(maxworkers=1)[:3]
    window = (0, 255) if planes.dtype == np.uint8 else None
    levels = np.pad(np.moveaxis(planes, 0, -1), [(0, 0), (0, 0), (0, 3 - len(planes))])
    return Scan(levels, window, unused=remarks.unused(3, series.shape[0], "channels"))


def dicom_header(file: IO[bytes]) -> pydicom.Dataset:
    """Reads the tags before the pixels. Of a deflated file, pydicom would inflate all."""
    start = file.read(144)
    meta = file.read(min(int.from_bytes(start[140:], "little"), _HEADER_BYTES))
    if uid.DeflatedExplicitVRLittleEndian.encode() in meta:
        head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(_HEADER_BYTES), _HEADER_BYTES)
        file = io.BytesIO(start + meta + zlib.compress(head, 0, -zlib.MAX_WBITS))
    file.seek(0)
    return pydicom.dcmread(file, stop_before_pixels=True)


def read_png(file: IO[bytes], orientation: int) -> Scan:
    """Reads a PNG of 16 bits, in colour or with transparency."""
    channels = imagecodecs.png_decode(file.read())
    count = channels.shape[-1]
    opacity = (channels[..., -1] >> 8).astype(np.uint8) if count in (2, 4) else None
    return Scan(channels[..., :3] if count >= 3 else channels[..., 0], orientation=orientation, opacity=opacity)


def read_dicom(file: IO[bytes], admit: Callable[[int], None], reading: Reading) -> Scan:
    """Reads the first frame. Its grey levels are in the scanner's units, such as Hounsfield's, unless windowed."""
    header = dicom_header(file)
    frames = int(header.get("NumberOfFrames") or 1)
    if frames > 1 and not reading.takes_first_frame:
        raise remarks.several_frames(frames)
    admit(header.get("Rows", 0) * header.get("Columns", 0))
    file.seek(0)
    tags = pydicom.dcmread(file)
    if "Rows" not in tags or not any(name in tags for name in _PIXEL_TAGS):
        raise ValueError("a DICOM file without a picture")
    # Lossy decoders round differently, so the choice of one can't be left to chance.
    syntax = tags.file_meta.get("TransferSyntaxUID")
    plugin = "pillow" if syntax == uid.JPEGBaseline8Bit else _PLUGIN if is_available(syntax) else ""
    stored = pixels.pixel_array(tags, index=0, decoding_plugin=plugin)
    unused = remarks.unused(1, frames, "frames")

    if tags.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, tags)[..., :3]
        return Scan(colours, (0, np.iinfo(colours.dtype).max), frames=frames, unused=unused)

    _gather_display_tags(tags)
    levels, window, hounsfield, padding = stored, None, None, _padding(stored, tags)
    if stored.ndim == 2:
        levels = pixels.apply_modality_lut(stored, tags)
        if _is_in_hounsfield(tags):
            hounsfield = _named_window(tags) or robust_range(levels if padding is None else levels[~padding].ravel())
        if reading.uses_ct_windows if hounsfield else not reading.pixel_range:
            levels, window = _windowed(levels, tags)
    if window is None and tags.get("BitsStored") == 8 and np.array_equal(levels, stored.astype(np.uint8)):
        window = (0, 255)  # as in any other file of 8 bits
    if padding is not None:
        levels = np.where(padding, np.nan, levels)
    is_inverted = tags.PhotometricInterpretation == "MONOCHROME1"
    is_inverted |= reading.minds_channels and tags.get("PresentationLUTShape") == "INVERSE"
    return Scan(levels, window, is_inverted, frames, unused, hounsfield=hounsfield)


def _is_in_hounsfield(tags: pydicom.Dataset) -> bool:
    """Anonymised files often lose their modality, but only CT puts its zero at air's level or below."""
    is_ct = tags.get("Modality") == "CT" or tags.get("RescaleIntercept", 0) <= _AIR
    return is_ct and tags.get("BitsStored") != 8


def _named_window(tags: pydicom.Dataset) -> Range | None:
    """Returns the lowest and the highest level of the file's first window."""
    if tags.get("WindowCenter") is None or tags.get("WindowWidth") is None:
        return None
    centre, width = (float(np.ravel(value)[0]) for value in (tags.WindowCenter, tags.WindowWidth))
    return (centre - width / 2, centre + width / 2) if width > 0 else None


def _gather_display_tags(tags: pydicom.Dataset) -> None:
    """pydicom looks for the rescale and the window at the top, where an enhanced file doesn't have them."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            if tags.get(groups) and (found := tags[groups][0].get(name)):
                tags.update(found[0])
    for name in ("RescaleSlope", "RescaleIntercept", "VOILUTFunction"):
        if name in tags and tags[name].is_empty:
            del tags[name]


def _windowed(levels: np.ndarray, tags: pydicom.Dataset) -> tuple[np.ndarray, Range | None]:
    """Puts the levels through the file's first table or window, if it has one. Also returns their new range."""
    if tags.get("VOILUTSequence"):
        entries, first, bits = tags.VOILUTSequence[0].LUTDescriptor
        if isinstance(table := tags.VOILUTSequence[0].LUTData, bytes) and len(table) < 2 * (entries or 2**16):
            tags.VOILUTSequence[0].LUTData = np.frombuffer(table, np.uint8).astype("<u2").tobytes()  # a byte an entry
        # With 8 here, pydicom would cut the index into the table to 8 bits too.
        tags.VOILUTSequence[0].LUTDescriptor = [entries, first, 16]
        inside = levels.astype(np.int64).clip(first, first + (entries or 2**16) - 1)
        return pixels.apply_voi(inside, tags), (0, 2**bits - 1)
    if tags.get("WindowCenter") is not None and tags.get("WindowWidth") is not None:
        with contextlib.suppress(ValueError, AttributeError):  # a width of 0, or a window on floats
            black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), tags).tolist()
            return pixels.apply_windowing(levels, tags), (black, white)
    return levels, None


def _padding(stored: np.ndarray, tags: pydicom.Dataset) -> np.ndarray | None:
    """Marks the pixels that only fill the frame around what was scanned, whose level would stretch the range."""
    if not isinstance(value := tags.get("PixelPaddingValue"), int):
        return None
    limit = tags.get("PixelPaddingRangeLimit")
    # Scanners often write a negative value with the tag's unsigned type.
    low, high = sorted(np.array([value, value if limit is None else limit]).astype(stored.dtype))
    return (low <= stored) & (stored <= high)


def is_available(syntax: str) -> bool:
    """Tells pydicom, which asks by this name, whether our plugin decodes a transfer syntax."""
    return syntax in _SYNTAXES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytes:
    """Decodes one frame, and tells `runner` how its bytes are laid out."""
    if runner.transfer_syntax in _JPEG_LS:
        frame = imagecodecs.jpegls_decode(encoded)
    elif runner.transfer_syntax in _JPEG_2000:
        frame = imagecodecs.jpeg2k_decode(encoded)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # which the codec has undone
            runner.set_option("photometric_interpretation", PhotometricInterpretation.RGB)
    else:
        # The same space on both sides leaves the colours to pydicom, which knows from the tags what they are.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        frame = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    return frame.tobytes()


for _syntax in _SYNTAXES:
    pixels.get_decoder(_syntax).add_plugin(_PLUGIN, (__name__, decode_frame.__name__))
