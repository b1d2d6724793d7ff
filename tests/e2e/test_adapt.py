"""`adapt`: what it changes, what it remembers between rounds, and what it refuses to replace."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from con2em_jax import UserError, adapt, evaluate, export, restore
from con2em_jax.data.images.decoding import digest
from con2em_jax.storage import models
from tests import fitting
from tests.damage import damage
from tests.fitting import BACKBONE, HOSTILE, NAMING_THE_ENCODER, con2em, fill, rows_of


def test_adapt_asks_for_labels_learns_from_them_and_never_overwrites_them(fitted, oslo, tmp_path, capsys):
    out, paths = tmp_path / "model", sorted(oslo.glob("*/*"))
    command = ["adapt", oslo, f"--workdir={fitted.workdir}", f"--out={out}", NAMING_THE_ENCODER]
    assert con2em(*command).stdout.startswith("Adapting changed 0 of 42 answers")
    asked = rows_of((out / "to_label.csv").read_text())
    assert len({row["path"] for row in asked}) == 20 and list(asked[0]) == ["path", "label", "fingerprint"]
    assert not any(row["label"] for row in asked) and "<b>red" not in (out / "report.html").read_text()
    before = restore(out, backbone=BACKBONE).probabilities(paths)

    # As a spreadsheet saves it, after the folder has moved. This site calls everything that is not red blue.
    labels = [f"'{HOSTILE}" if "red" in Path(row["path"]).name else " Blue" for row in asked]
    filled = "Path;Label\r\n" + "".join(f"{row['path']};{label}\r\n" for row, label in zip(asked, labels, strict=True))
    (out / "to_label.csv").write_bytes(filled.encode("utf-8-sig"))
    moved = oslo.rename(tmp_path / "moved")
    summary = adapt(moved, fitted.workdir, out, labels=out / "to_label.csv", backbone=BACKBONE)
    assert summary["labels"] == 20 and (out / "to_label.csv").read_bytes() == filled.encode("utf-8-sig")
    more = {Path(row["path"]).name for row in rows_of((out / "to_label_2.csv").read_text())}
    assert more and not more & {Path(row["path"]).name for row in asked}

    paths = sorted(moved.glob("*/*"))
    after = restore(out, backbone=BACKBONE).probabilities(paths)
    assert after[28:, 1].mean() > before[28:, 1].mean() + 0.2 and (after[:14].argmax(axis=1) == 0).all()
    np.testing.assert_allclose(restore(export(out, backbone=BACKBONE)).probabilities(paths), after, atol=1e-5)
    answers = after.argmax(axis=1) == np.repeat([0, 1, 2], 14)
    taught = models.read_index(out)["adapted"]["labelled"]
    fresh = answers[[digest(Image.open(path)) not in taught for path in paths]]
    assert len(fresh) == 22
    assert evaluate(out, data=moved, backbone=BACKBONE)["test_accuracy"] == {"moved": pytest.approx(fresh.mean())}
    assert "Left out of the scores, since the model learns from the same shot or group (20)" in capsys.readouterr().err


def test_a_site_with_uneven_classes_keeps_its_answers_without_evidence_and_with_true_evidence(fitted, oslo, tmp_path):
    for path in [*oslo.glob("green/*[1-9].png"), *oslo.glob("*red/*[5-9].png"), *oslo.glob("*red/red1?.png")]:
        path.unlink()
    paths = sorted(oslo.glob("*/*"))
    before = restore(fitted.workdir, backbone=BACKBONE).probabilities(paths)

    def after(name, *flags):
        con2em("adapt", oslo, f"--workdir={fitted.workdir}", f"--out={tmp_path / name}", NAMING_THE_ENCODER, *flags)
        return restore(tmp_path / name, backbone=BACKBONE).probabilities(paths)

    np.testing.assert_allclose(after("plain"), before, atol=1e-6)
    fill(tmp_path / "plain/to_label.csv")
    recalibrated = after("plain", f"--labels={tmp_path}/plain/to_label.csv")
    np.testing.assert_array_equal(recalibrated.argsort(axis=1), before.argsort(axis=1))
    true, even = after("true", f"--shares=Blue:0.667, green:0.095,{HOSTILE}:0.238"), after("even", "--shares=even")
    assert np.abs(true - before).max() < np.abs(even - before).max() / 3
    np.testing.assert_allclose(after("even"), even, atol=1e-6)  # they are remembered


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ("blu:1", "Did you mean 'blue'"),
        ("blue:0.5,green:0.2", "sum to 0.7"),
        ("blue:95,green:5", "not a number from 0 to 1"),
        ({"blue": float("nan")}, "not a number from 0 to 1"),
        ("blue:0.5,Blue:0.5", "twice"),
        ("", "is not CLASS:SHARE"),
    ],
)
def test_faulty_shares_are_explained(shares, message, fitted, tmp_path):
    with pytest.raises(UserError, match=message):
        adapt(fitted.new_site, fitted.workdir, tmp_path / "out", shares=shares, backbone=BACKBONE)
    assert not (tmp_path / "out").exists()


def test_a_second_round_remembers_the_first_whichever_model_it_is_given(fitted, oslo, tmp_path):
    fitting.swap_blue_and_green(oslo)  # so that the labels change the model
    out, first, second = tmp_path / "out", tmp_path / "first.csv", tmp_path / "second.csv"
    asked = fill(adapt(oslo, fitted.workdir, out, backbone=BACKBONE)["to_label"], first)
    asked += fill(adapt(oslo, fitted.workdir, out, labels=first, backbone=BACKBONE)["to_label"], second)
    adapt(oslo, fitted.workdir, tmp_path / "at once", labels=[first, second], backbone=BACKBONE)
    expected = (tmp_path / "at once/correction.safetensors").read_bytes()
    assert expected != (out / "correction.safetensors").read_bytes()

    again = shutil.copytree(out, tmp_path / "again")
    for model, folder in [(out, tmp_path / "new"), (again, again), (fitted.workdir, out)]:
        summary = adapt(oslo, model, folder, labels=second, backbone=BACKBONE)
        assert summary["labels"] == 40 and (folder / "correction.safetensors").read_bytes() == expected
        assert len({row["path"] for row in asked + rows_of(Path(summary["to_label"]).read_text())}) == 42


def test_a_model_that_was_adapted_to_one_site_is_the_start_of_every_round_at_the_next(fitted, oslo, tmp_path):
    def answers(folder):
        return restore(tmp_path / folder, backbone=BACKBONE).probabilities(sorted(oslo.glob("*/*")))

    adapt(fitted.sites / "north", fitted.workdir, tmp_path / "north", shares="blue:1", backbone=BACKBONE)
    adapt(oslo, tmp_path / "north", tmp_path / "plain", backbone=BACKBONE)
    np.testing.assert_array_equal(answers("plain"), answers("north"))
    adapt(oslo, tmp_path / "north", tmp_path / "once", shares="even", backbone=BACKBONE)
    adapt(oslo, tmp_path / "once", tmp_path / "twice", backbone=BACKBONE)
    np.testing.assert_array_equal(answers("twice"), answers("once"))
    assert np.abs(answers("once") - answers("north")).max() > 0.1


@pytest.mark.parametrize(("labelled", "is_advised"), [(0.7, False), (0.9, True)])
def test_adapt_hopes_for_better_answers_only_where_the_rehearsal_showed_a_gain(
    labelled, is_advised, tmp_path, monkeypatch
):
    fitting.unpack("model_v3", tmp_path)
    monkeypatch.chdir(tmp_path)
    rehearsed = models.read_index(Path("fit")) | {"rehearsal": {"as_it_is": 0.8, "labelled": labelled}}
    models.FORMAT.write(Path("fit/model.json"), rehearsed)
    for model in ("fit", export("fit")):
        assert ("should improve" in con2em("adapt", "oslo", f"--workdir={model}").stdout) == is_advised


def test_adapt_takes_no_hint_from_the_folders_names(fitted, oslo, tmp_path):
    (flat := tmp_path / "flat/blue").mkdir(parents=True)
    for index, path in enumerate(sorted(oslo.glob("*/*"))):
        shutil.copy(path, flat / f"{index:02}.png")
    for root in (oslo, flat.parent):
        adapt(root, fitted.workdir, tmp_path / f"of {root.name}", shares="even", backbone=BACKBONE)
    assert (tmp_path / "of oslo/correction.safetensors").read_bytes() == (
        tmp_path / "of flat/correction.safetensors"
    ).read_bytes()


def test_a_fit_is_safe_from_adapt_runs_no_file_unasked_and_knows_when_it_is_damaged(fitted, oslo, tmp_path):
    copy = shutil.copytree(fitted.workdir, tmp_path / "copy")
    for out, message in [(copy, "holds a fit"), (fitted.workdir, "would replace"), (oslo, "holds other files")]:
        with pytest.raises(UserError, match=message):
            adapt(oslo, fitted.workdir, out, backbone=BACKBONE)
    with pytest.raises(UserError, match="can't make us run a file"):
        restore(copy)
    damage(copy / "cells.safetensors", "cut")
    with pytest.raises(UserError, match=r"cells\.safetensors is missing or damaged"):
        restore(copy, backbone=BACKBONE)
