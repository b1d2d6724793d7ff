"""`predict` with a fit's model or its export."""

import contextlib
import dataclasses
import io
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from con2em_jax import UserError, adapt, export, restore
from con2em_jax.inference.predict import write_predictions
from tests import fitting
from tests.fitting import BACKBONE, HOSTILE, NAMING_THE_ENCODER, con2em, rows_of


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(fitting.solved(tmp_path_factory).workdir, tmp_path_factory.mktemp("export"), backbone=BACKBONE)


def predicted(model, *inputs, **options):
    write_predictions(model, list(map(str, inputs)), out := io.StringIO(), **options)
    return rows_of(out.getvalue())


def test_predict_streams_csv_and_names_what_it_cannot_read(exported, photos, tmp_path):
    inbox = shutil.copytree(photos / "east", tmp_path / "-in box")
    (inbox / "red/cut.png").write_bytes((inbox / "red/red0.png").read_bytes()[:60])
    (inbox / "notes.txt").write_text("no image")
    os.mkfifo(inbox / "pipe.jpg")
    shutil.copy(inbox / "red/red0.png", inbox / 'a, "b"\nü.PNG')
    with contextlib.chdir(tmp_path):
        result = con2em("predict", f"--workdir={exported}", "--", "-in box", "gone.png")
    rows = rows_of(result.stdout)
    assert list(rows[0]) == ["path", "label", "probability", "unknown"] and len(rows) == 22
    assert all((tmp_path / row["path"]).is_file() and row["path"].startswith("./-") for row in rows)
    assert {row["label"] for row in rows if "/red" in row["path"]} == {f"'{HOSTILE}"}
    assert all(name in result.stderr for name in ("cut.png", "pipe.jpg", "gone.png", "skipped the 3"))


def test_predict_keeps_to_a_list_of_classes_and_marks_doubt(exported, photos):
    model, paths = restore(exported), sorted(photos.glob("east/*/*"))
    among = model.probabilities(paths)[:, 1:]
    among /= among.sum(axis=1, keepdims=True)
    threshold = float(np.median(among.max(axis=1))) + 1e-4
    rows = predicted(model, photos / "east", classes=["Green, blue"], all_probabilities=True, threshold=threshold)
    np.testing.assert_allclose([[float(row["p(blue)"]), float(row["p(green)"])] for row in rows], among, atol=2e-6)
    assert [row["label"] for row in rows] == [["blue", "green"][index] for index in among.argmax(axis=1)]
    assert [row["review"] == "yes" for row in rows] == (among.max(axis=1) < threshold).tolist()
    with pytest.raises(UserError, match="Did you mean 'green'"):
        predicted(model, photos, classes=["gren"])
    with pytest.raises(UserError, match="no readable image"):
        predicted(model, exported)


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_output_onto_a_full_disk_gets_a_message(exported, photos):
    for command in [("predict", f"--workdir={exported}", photos), ("data", "check", photos, "--json"), ("--help",)]:
        with contextlib.suppress(OSError), Path("/dev/full").open("w") as full:  # closing it fails too
            said = con2em(*command, status=2, out=full).stderr
        assert said.splitlines()[-1].startswith("Error: Cannot write the output: No space left on device.")


def test_an_export_replaces_only_an_export_and_knows_when_it_is_damaged(fitted, exported, tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="holds other files"):
        export(fitted.workdir, tmp_path, backbone=BACKBONE)
    copy = shutil.copytree(exported, tmp_path / "copy")
    (copy / "model.jax").write_bytes((copy / "model.jax").read_bytes()[:-1])
    with pytest.raises(UserError, match="damaged"):
        restore(copy)
    assert restore(export(fitted.workdir, copy, backbone=BACKBONE)).classes == [HOSTILE, "blue", "green"]


def test_foreign_pictures_are_marked_however_few_they_are(fitted, tmp_path):
    oslo = fitted.new_site
    (foreign := tmp_path / "foreign").mkdir()
    for index in range(20):
        Image.new("RGB", (9, 9), (255, 255 - index, 255)).save(foreign / f"{index}.png")
    marked = rows_of(
        con2em("predict", f"--workdir={fitted.workdir}", NAMING_THE_ENCODER, "--unknown", oslo, foreign).stdout
    )
    assert [row["unknown"] for row in marked[42:]] == ["yes"] * 20
    assert sum(row["unknown"] == "yes" for row in marked[:42]) <= 4
    scores = restore(fitted.workdir, backbone=BACKBONE).unknown([row["path"] for row in marked])
    assert (scores > 1).tolist() == [row["unknown"] == "yes" for row in marked]

    familiar = [row["path"] for row in marked if row["unknown"] == "no"]
    plain = con2em("predict", f"--workdir={fitted.workdir}", NAMING_THE_ENCODER, *familiar, foreign / "0.png")
    assert plain.stdout.startswith("path,label,probability,unknown\n") and "Warning: 1 of " in plain.stderr
    assert [row["unknown"] for row in rows_of(plain.stdout)] == ["no"] * len(familiar) + ["yes"]
    assert "foreign" not in con2em("predict", f"--workdir={fitted.workdir}", NAMING_THE_ENCODER, *familiar).stderr
    adapt(foreign, fitted.workdir, tmp_path / "adapted", backbone=BACKBONE)  # which is no evidence that they belong
    assert restore(tmp_path / "adapted", backbone=BACKBONE).unknown(foreign.iterdir()).min() > 1
    with pytest.raises(UserError, match="keeps nothing of its training pictures"):
        predicted(dataclasses.replace(restore(fitted.workdir, backbone=BACKBONE), cells=None), oslo, unknown=True)
