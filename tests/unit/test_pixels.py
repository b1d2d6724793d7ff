"""Deep, float and DICOM pictures keep their contrast, and are the same in training and in prediction."""

import csv
import dataclasses
import io
import os
import shutil
import sys
import tracemalloc

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid

from con2em_jax import UserError, load_config, restore
from con2em_jax.data import images
from con2em_jax.data.images import decoding
from con2em_jax.data.images.reading import Convention, Reading
from con2em_jax.data.images.remarks import Remark
from con2em_jax.data.settings import check_data_settings
from con2em_jax.data.task import Task
from con2em_jax.inference.export import write_export
from con2em_jax.inference.predict import write_predictions
from tests import toys

# Both ends of the scale are well filled, so these are their own robust range.
COLOUR = np.random.default_rng(0).integers(-30, 286, (24, 32, 3)).clip(0, 255).astype(np.uint8)
GREY = COLOUR[..., 0]
TWELVE_BITS = GREY.astype(np.uint16) * 16
HOUNSFIELD = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}  # of `TWELVE_BITS`: 8 * GREY - 1000
WINDOW = {"WindowCenter": [-490, 0], "WindowWidth": [1020, 10], "VOILUTFunction": "LINEAR_EXACT"}  # the darker half
WINDOWED = np.minimum(2 * GREY.astype(int), 255)


def tiff(array, **options):
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def tags_of(**values):
    tags = pydicom.Dataset()
    tags.update(values)
    return tags


def dicom(array, photometric="MONOCHROME2", syntax=None, encode=None, bits=None, **values):
    tags = tags_of(SOPClassUID=uid.SecondaryCaptureImageStorage)
    tags.set_pixel_data(array, photometric, bits or 8 * array.itemsize)
    tags.update(values)
    if syntax:
        tags.file_meta.TransferSyntaxUID = syntax
        tags.PixelData = pydicom.encaps.encapsulate([bytes(encode(array))])
        tags["PixelData"].VR = "OB"
    tags.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def load(content, **reading):
    return decoding.load(io.BytesIO(content), Reading(**reading))


def assert_shows(loaded, expected, tolerance=0):
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    np.testing.assert_allclose(np.asarray(loaded.image, int), expected, atol=tolerance, rtol=0)
    np.testing.assert_array_equal(decoding.decode(loaded.pixels_alone()), loaded.image)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_a_tiff_of_any_type_and_range_gives_the_picture_of_8_bits(dtype, order):
    rng = np.random.default_rng(0)
    for picture, photometric in ((GREY, "minisblack"), (COLOUR, "rgb")):
        for compression in (None, "lzw", "zlib"):
            if dtype.startswith("f"):
                step = 10 ** rng.uniform(-6, 6)
                black = step * rng.uniform(-2000, 2000)
            else:
                limits = np.iinfo(dtype)
                step = rng.integers(1, (limits.max - limits.min) // 255, endpoint=True)
                black = rng.integers(limits.min, limits.max - 255 * step, endpoint=True)
            levels = (black + step * picture.astype(float)).astype(dtype)
            loaded = load(tiff(levels, byteorder=order, compression=compression, photometric=photometric))
            assert_shows(loaded, picture)
            assert not loaded.remarks


def test_other_deep_files_give_it_too():
    colour, half_clear = COLOUR.astype(np.uint16) * 16, np.full(GREY.shape, 65535, np.uint16)
    half_clear[:12] = 0
    assert_shows(load(toys.encoded(Image.fromarray(TWELVE_BITS), "PNG")), GREY)
    assert_shows(load(imagecodecs.png_encode(colour)), COLOUR)
    assert_shows(load(imagecodecs.png_encode(np.dstack([TWELVE_BITS, half_clear]))), np.where(half_clear, GREY, 255))
    assert_shows(load(tiff(colour.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")), COLOUR)
    assert_shows(load(tiff(colour, extratags=[(274, "H", 1, 6)])), np.rot90(COLOUR, -1))
    assert_shows(load(tiff(TWELVE_BITS, photometric="miniswhite")), 255 - GREY)


@pytest.mark.parametrize(("odd", "shown"), [(1.02, 255), (1e30, 255), (np.inf, 255), (-9999, 0), (np.nan, 0)])
def test_one_odd_pixel_changes_nothing_else(odd, shown):
    for picture in (GREY, COLOUR):
        levels, expected = picture / np.float32(255), picture.copy()
        levels[3, 3], expected[3, 3] = odd, shown
        assert_shows(load(tiff(levels, photometric="rgb" if picture is COLOUR else None)), expected)


def test_a_few_spots_are_kept_and_an_even_picture_is_called_flat():
    spots = np.zeros((100, 100), np.uint16)
    spots[5, :4] = 900
    assert_shows(load(tiff(spots)), 255 * (spots > 0))
    for level in (np.float32(7), np.float32(np.nan), np.uint8(90)):
        assert load(tiff(np.full((4, 4), level))).remarks == [Remark("flat")]


def test_a_fixed_range_keeps_the_absolute_level_and_leaves_8_bits_alone():
    assert_shows(load(tiff(TWELVE_BITS), pixel_range=(0, 2040)), WINDOWED)
    assert_shows(load(dicom(TWELVE_BITS, **HOUNSFIELD, **WINDOW), pixel_range=(-1000, 1040)), GREY)
    for content in (tiff(GREY), dicom(GREY)):
        np.testing.assert_array_equal(load(content, pixel_range=(0, 2040)).image.getchannel(0), GREY)
    assert load(tiff(TWELVE_BITS), pixel_range=(0, 65535)).remarks == [Remark("faint", "levels from 0 to 4080")]


@pytest.mark.parametrize("text", ["4095", "9,1", "1,1", "0,inf", "nan,1", "0-4095", "0,1,2"])
def test_a_range_is_two_rising_numbers(text):
    data = load_config("folder", {"data.root": "any"}).data
    data.pixel_range = text
    with pytest.raises(UserError, match="such as 0,4095"):
        check_data_settings(data)


def test_the_old_scale_is_remarked_on_only_where_it_is_unsound():
    def kinds(levels):
        return [remark.kind for remark in load(tiff(levels), rule=Convention.RELEASE_0_1).remarks]

    unit = GREY / np.float32(255)
    for sound in (GREY.astype(np.uint16) * 257, unit, 255 * unit):
        assert kinds(sound) == []
    for unsound in (TWELVE_BITS, 1.02 * unit, 280 + 40 * unit, 1000 * unit, 2 * unit - 1):
        assert kinds(unsound) == ["old_scale"]


def test_dicom_is_rescaled_windowed_and_inverted():
    assert_shows(load(dicom(TWELVE_BITS, **HOUNSFIELD)), GREY)
    assert_shows(load(dicom(TWELVE_BITS, **HOUNSFIELD, **WINDOW)), WINDOWED)
    assert_shows(load(dicom(TWELVE_BITS, "MONOCHROME1", **HOUNSFIELD, **WINDOW)), 255 - WINDOWED)
    assert_shows(load(dicom(TWELVE_BITS, "MONOCHROME1")), 255 - GREY)
    assert_shows(load(dicom(4080 - TWELVE_BITS, **WINDOW, RescaleSlope=-0.5, RescaleIntercept=1040)), WINDOWED)
    assert_shows(load(dicom(TWELVE_BITS, WindowCenter=0, WindowWidth=0, RescaleSlope="", RescaleIntercept="")), GREY)
    assert_shows(load(dicom(GREY // 2)), GREY // 2)
    assert load(dicom(TWELVE_BITS, WindowCenter=-500, WindowWidth=100)).remarks == [Remark("flat")]


def test_dicom_tables_padding_and_enhanced_frames():
    table = tags_of(LUTDescriptor=[2041, 0, 8])
    table.add_new("LUTData", "US", [level // 8 for level in range(2041)])
    assert_shows(load(dicom(TWELVE_BITS, VOILUTSequence=[table])), WINDOWED)

    padded, expected = TWELVE_BITS.astype(np.int16), GREY.copy()
    padded[:5], expected[:5] = -2000, 0
    assert_shows(load(dicom(padded, PixelPaddingValue=-2000)), expected)

    shared = tags_of(PixelValueTransformationSequence=[tags_of(**HOUNSFIELD)])
    groups = {
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": [tags_of(FrameVOILUTSequence=[tags_of(**WINDOW)])] * 2,
    }
    loaded = load(dicom(np.stack([TWELVE_BITS, 0 * TWELVE_BITS]), **groups), takes_first_frame=True)
    assert_shows(loaded, WINDOWED)
    assert loaded.remarks == [Remark("unused", "1 of 2 frames")]


@pytest.mark.parametrize(
    ("syntax", "encode", "tolerance"),
    [
        (uid.JPEGLosslessSV1, lambda array: imagecodecs.jpeg8_encode(array, lossless=True, bitspersample=12), 0),
        (uid.JPEGExtended12Bit, lambda array: imagecodecs.jpeg8_encode(array, level=100, bitspersample=12), 1),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode, 0),
        (uid.JPEG2000Lossless, lambda array: imagecodecs.jpeg2k_encode(array, codecformat="j2k"), 0),
        (uid.HTJ2KLossless, lambda array: imagecodecs.htj2k_encode(array, reversible=True), 0),
    ],
    ids=lambda value: getattr(value, "keyword", ""),
)
def test_compressed_dicom(syntax, encode, tolerance):
    content = dicom(TWELVE_BITS, syntax=syntax, encode=encode, bits=12, **HOUNSFIELD, **WINDOW)
    assert_shows(load(content), WINDOWED, tolerance)


def test_a_fourth_band_is_no_opacity_and_pages_of_stains_are_colours():
    infrared = np.dstack([COLOUR, GREY.clip(1, 200)])
    content = tiff(infrared, photometric="rgb", extrasamples=["unassalpha"])
    assert_shows(loaded := load(content, minds_channels=True), COLOUR)
    assert loaded.remarks == [Remark("unused", "1 of 4 channels")]
    assert np.asarray(load(content).image).mean() > COLOUR.mean() + 30  # as a released model has learned it
    cut_out = tiff(np.dstack([COLOUR, np.uint8(255 * (GREY > 99))]), photometric="rgb", extrasamples=["unassalpha"])
    assert_shows(load(cut_out, minds_channels=True), np.where(GREY[..., None] > 99, COLOUR, 255))

    for kind in ("imagej", "ome"):
        stains = tiff(np.moveaxis(COLOUR, 2, 0), photometric="minisblack", metadata={"axes": "CYX"}, **{kind: True})
        assert_shows(load(stains, minds_channels=True), COLOUR)


def test_dicom_with_a_table_of_bytes_or_an_inverse_presentation():
    table = tags_of(LUTDescriptor=[2041, 0, 8])
    table.add_new("LUTData", "OW", bytes(level // 8 for level in range(2041)) + b"\0")
    assert_shows(load(dicom(TWELVE_BITS, VOILUTSequence=[table])), WINDOWED)
    for photometric in ("MONOCHROME1", "MONOCHROME2"):
        assert_shows(load(dicom(GREY, photometric, PresentationLUTShape="INVERSE"), minds_channels=True), 255 - GREY)


def test_a_deflated_volume_is_refused_without_inflating_it():
    tags = pydicom.dcmread(io.BytesIO(dicom(np.zeros((200, 512, 512), np.uint16))))
    tags.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    tags.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    tracemalloc.start()
    with pytest.raises(ValueError, match="200 frames"):
        load(buffer.getvalue())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 < len(tags.PixelData)


def test_a_huge_deep_picture_looks_the_same_when_it_is_thinned(monkeypatch):
    ramp = np.float32(np.add.outer(np.arange(600), np.arange(900)))
    whole = load(tiff(ramp), shrink_side=24, minds_channels=True)
    monkeypatch.setattr(decoding, "_HUGE", 1000)
    for dtype in (np.float32, np.float64):  # by Pillow, and by tifffile
        assert_shows(load(tiff(ramp.astype(dtype)), shrink_side=24, minds_channels=True), np.asarray(whole.image), 4)


def test_unused_pages_frames_and_channels_are_counted():
    def unused(content):
        loaded = load(content, takes_first_frame=True)
        np.testing.assert_array_equal(loaded.image.getchannel(0), GREY)
        return [remark.detail for remark in loaded.remarks]

    pages, five = COLOUR.transpose(2, 0, 1), np.dstack([COLOUR, GREY, GREY])
    first, *others = map(Image.fromarray, pages)
    assert unused(toys.encoded(first, "GIF", save_all=True, append_images=others)) == ["2 of 3 frames"]
    assert unused(toys.encoded(first, "TIFF", save_all=True, append_images=[first.reduce(4)])) == []
    for dtype in (np.uint8, np.uint16, np.float64):
        assert unused(tiff(pages.astype(dtype), photometric="minisblack")) == ["2 of 3 pages"]
        assert unused(tiff(five.astype(dtype), photometric="rgb", planarconfig="contig")) == ["2 of 5 channels"]
        two = tiff(COLOUR[..., :2].astype(dtype), photometric="minisblack", planarconfig="contig")
        assert unused(two) == ["1 of 2 channels"]


@pytest.fixture
def scans(root):
    """The toy photos, and some deep files that sort first."""
    large = np.kron(TWELVE_BITS, np.ones((17, 17), np.uint16))
    files = {
        "0.tif": tiff(TWELVE_BITS),
        "1.tif": tiff(large),
        "2.tif": tiff(COLOUR / 255, photometric="rgb"),
        "3.tif": dicom(large),
    }
    for name, content in files.items():
        (root / "east/blue" / name).write_bytes(content)
    return [root / "east/blue" / name for name in files]


def test_each_reading_has_its_own_copy_and_prediction_sees_the_same_pictures(root, scans, finished, tmp_path):
    cases = [
        ({"reading": 2}, Reading(Convention.VIEWER, 384), 4, 255),
        ({"pixel_range": "-0.5,8160"}, Reading(Convention.VIEWER, 384, (-0.5, 8160)), 4, 128),
        ({"reading": 1}, Reading(Convention.RELEASE_0_1, 384), 2, 16),
    ]
    model, fingerprints = restore(finished), set()
    for settings, reading, readable, brightest in cases:
        dataset, model = toys.prepared(root, tmp_path, **settings), dataclasses.replace(model, reading=reading)
        fingerprints.add(dataset.fingerprint)
        assert (np.max(dataset.image(0, 0)), len(dataset.unreadable)) == (brightest, 4 - readable)
        for row, path in enumerate(scans[:readable]):
            assert model.load(path).digest == dataset.digests[0][row] == decoding.digest(dataset.image(0, row))
        assert model.load(Image.fromarray(TWELVE_BITS)).digest == dataset.digests[0][0]
    assert len(fingerprints) == 1
    remarked = {row: picture.remarks for row, picture in enumerate(dataset.pictures[0]) if picture.remarks}
    assert remarked == {row: [Remark("old_scale", "levels from 0 to 4080")] for row in (0, 1)}


def test_a_run_and_its_export_keep_their_reading(run, tmp_path):
    toys.amend_identity(run, lambda content: content["config"]["data"].update(pixel_range="-160,240"))
    write_export(restore(run), tmp_path / "export")
    assert restore(tmp_path / "export").reading == Reading(Convention.VIEWER, 384, (-160, 240), minds_channels=True)


def test_the_checks_name_flat_pictures_and_unused_channels(root):
    (root / "north/red/a.tif").write_bytes(b"")  # which must not shift the others' places
    (root / "north/red/b.tif").write_bytes(
        tiff(np.dstack([TWELVE_BITS] * 2), photometric="minisblack", planarconfig="contig")
    )
    Image.new("RGB", (8, 8)).save(root / "north/red/c.png")
    found = {finding.kind: finding.cases for finding in Task.find(toys.config(root).data, 0).findings()}
    assert (found["unused"], found["flat"]) == (["north/red/b.tif: 1 of 2 channels"], ["north/red/c.png"])


def test_a_missing_extra_is_an_error_that_leaves_nothing_cached(root, scans, finished, monkeypatch):
    cut = toys.encoded(Image.fromarray(GREY), "TIFF", compression="tiff_lzw")[:200]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "imagecodecs", None)
        patch.delitem(sys.modules, f"{images.__name__}.medical", raising=False)
        with pytest.raises(UserError, match=r"east/blue/2\.tif.*pip install '\.\[medical\]"):
            toys.prepared(root)
        with pytest.raises(UserError, match=r"3\.tif.*DICOM.*pip install '\.\[medical\]"):
            write_predictions(restore(finished), [str(scans[0]), str(scans[3])], io.StringIO())
        assert_shows(load(tiff(TWELVE_BITS)), GREY)
        with pytest.raises(ValueError, match="cut short"), pytest.warns(UserWarning):
            load(cut)
    assert not toys.prepared(root).unreadable


def test_predict_accounts_for_every_file_and_writes_valid_csv(finished, photos, tmp_path, capsys):
    (tmp_path / "scan.dcm").write_bytes(dicom(TWELVE_BITS))
    (tmp_path / "deep.tif").write_bytes(tiff(TWELVE_BITS))
    for name in (os.fsdecode(b"caf\xe9.png"), "a\rb.png", "a.txt", "b.TXT", "c.mov"):
        shutil.copy(photos / "east/red/red0.png", tmp_path / name)
    model = restore(finished)
    write_predictions(model, [str(tmp_path)], out := io.StringIO())
    rows = csv.DictReader(out.getvalue().encode().decode().splitlines())
    names = [row["path"].removeprefix(f"{tmp_path}/") for row in rows]
    assert names == [r"a\rb.png", r"caf\xe9.png", "deep.tif", "scan.dcm"]
    assert capsys.readouterr().err == "Answered for 4 images. Left out 3 files of other kinds (2 .txt, 1 .mov).\n"

    released = dataclasses.replace(model, reading=Reading(Convention.RELEASE_0_1, 384))
    write_predictions(released, [str(tmp_path)], io.StringIO())
    said = capsys.readouterr().err
    assert "scan.dcm: DICOM, which" in said and "deep.tif: levels from 0 to 4080" in said
    released.probabilities([Image.fromarray(TWELVE_BITS)] * 5)
    assert "lose their contrast" in capsys.readouterr().err
    model.probabilities([Image.open(io.BytesIO(tiff(COLOUR.astype(np.uint16) * 16)))])
    assert "Give their paths instead" in capsys.readouterr().err
