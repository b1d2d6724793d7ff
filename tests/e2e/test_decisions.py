"""What a fit and its adaptation decide and promise, in every form of the model."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from con2em_jax import UserError, adapt, evaluate, export, fit_images, restore
from con2em_jax.onnx.session import Session
from tests import fitting
from tests.fitting import BACKBONE, HOSTILE, NAMING_THE_ENCODER, SMALL, con2em, fill, flags, rows_of


def predicted(workdir, *arguments):
    return rows_of(con2em("predict", f"--workdir={workdir}", NAMING_THE_ENCODER, *arguments).stdout)


def test_the_held_out_answers_add_up_to_the_summary(fitted):
    rows = rows_of((fitted.workdir / "held_out.csv").read_text())
    assert list(rows[0]) == ["path", "site", "group", "label", "predicted", f"p({HOSTILE})", "p(blue)", "p(green)"]
    for site, accuracy in fitted.summary["held_out_accuracy"].items():
        assert np.mean([row["label"] == row["predicted"] for row in rows if row["site"] == site]) == accuracy
    assert {row["label"] for row in rows} == {f"'{HOSTILE}", "blue", "green"}
    model = restore(fitted.workdir, backbone=BACKBONE)
    paths = [fitted.sites / row["path"] for row in rows[::20]]
    np.testing.assert_array_equal(
        model.affine_head()(model.features(paths)).argmax(1), model.probabilities(paths).argmax(1)
    )


def test_the_rule_for_a_costly_class_lives_in_every_form_of_the_model(fitted, tmp_path, monkeypatch):
    fitting.skip_saving_charts(monkeypatch)
    summary = fit_images(fitted.sites, tmp_path / "fit", SMALL, catch="Green:0.97")  # one green picture is blue
    assert (
        summary["catch"]["recall"] == 1
        and summary["catch"]["false_alarms"] > 0
        and "not promised" in summary["verdict"]
    )
    assert "Recall against false alarms" in (tmp_path / "fit/report.html").read_text()

    paths = sorted(fitted.new_site.glob("*/*"))
    plain, model = (restore(folder, backbone=BACKBONE) for folder in (fitted.workdir, tmp_path / "fit"))
    answers = model.probabilities(paths).argmax(axis=1)
    assert np.sum(answers == 2) > np.sum(plain.probabilities(paths).argmax(axis=1) == 2)
    folder = export(tmp_path / "fit", backbone=BACKBONE, onnx=True)
    assert [row["label"] == "green" for row in predicted(tmp_path / "fit", *paths)] == (answers == 2).tolist()
    np.testing.assert_array_equal(restore(folder).probabilities(paths).argmax(axis=1), answers)
    pixels = np.stack([model.load(path).pixels for path in paths])
    np.testing.assert_array_equal(
        Session((folder / "model.onnx").read_bytes())(pixels)["logits"].argmax(axis=1), answers
    )

    # The site's own labels show that a modest recall needs no offset.
    sheet = adapt(fitted.new_site, tmp_path / "fit", tmp_path / "oslo", count=42, backbone=BACKBONE)["to_label"]
    fill(sheet)
    for catch, is_raised in [(None, True), ("green:0.8", False), (None, False)]:
        adapt(fitted.new_site, tmp_path / "fit", tmp_path / "oslo", catch=catch, backbone=BACKBONE)
        assert (restore(tmp_path / "oslo", backbone=BACKBONE).catch.offset > 0) == is_raised


def test_labels_give_a_promise_that_predict_and_the_card_carry(fitted, oslo, tmp_path):
    out = tmp_path / "model"
    first = adapt(oslo, fitted.workdir, out, count=30, backbone=BACKBONE)
    assert first["accuracy"] is None and len(fill(first["to_label"], tmp_path / "filled.csv")) == 30
    summary = adapt(oslo, fitted.workdir, out, labels=tmp_path / "filled.csv", backbone=BACKBONE)
    accuracy, least = summary["accuracy"], summary["unchecked"]["least_confidence"]
    assert 0.8 < accuracy["low"] < accuracy["high"] == 1 and accuracy["level"] == 0.9 and accuracy["drawn"]
    assert restore(out, backbone=BACKBONE).least_confidence == least
    rows = predicted(out, oslo)
    assert [row["review"] == "yes" for row in rows] == [float(row["probability"]) < least for row in rows]

    card = (export(out, backbone=BACKBONE) / "model_card.md").read_text()
    assert "90% interval" in card and "can go unchecked" in card
    assert not any(private in card for private in ("oslo", "north", str(tmp_path), "<b>"))

    strict = adapt(oslo, fitted.workdir, out, error_rate=0.01, backbone=BACKBONE)
    assert (
        "can't promise an error rate of 1%" in " ".join(strict["findings"]) and "review" not in predicted(out, oslo)[0]
    )


def test_labels_may_bring_a_class_which_later_rounds_keep(fitted, oslo, tmp_path):
    paths = sorted(oslo.glob("blue/*"))
    (oslo / "white").mkdir()
    for path in paths:
        Image.open(path).point(lambda level: 190 + level // 4).save(oslo / "white" / path.name)
    fill(adapt(oslo, fitted.workdir, tmp_path / "model", backbone=BACKBONE)["to_label"])
    for workdir in (fitted.workdir, tmp_path / "model"):
        assert adapt(oslo, workdir, tmp_path / "model", backbone=BACKBONE)["new_classes"] == ["white"]
        model = restore(export(tmp_path / "model", backbone=BACKBONE))
        assert model.classes == [HOSTILE, "blue", "green", "white"]
        answers = model.probabilities(sorted(oslo.glob("*/*"))).argmax(axis=1)
        assert np.mean(answers == np.repeat([0, 1, 2, 3], 14)) > 0.95


def test_predict_and_adapt_take_a_label_file_and_its_groups(fitted, oslo, tmp_path):
    paths = [path.relative_to(oslo) for path in sorted(oslo.glob("*/*"))]
    (oslo / "scans.csv").write_text("File;Patient\n" + "".join(f"{path};p{i // 7}\n" for i, path in enumerate(paths)))
    assert [Path(row["path"]) for row in predicted(fitted.workdir, oslo / "scans.csv")] == [
        oslo / path for path in paths
    ]
    rows = predicted(fitted.workdir, oslo / "scans.csv", "--per_group")
    assert [(row["group"], row["images"]) for row in rows] == [(f"p{index}", "7") for index in range(6)]
    assert [row["label"] for row in rows[2:]] == ["blue", "blue", "green", "green"]
    assert len(predicted(fitted.workdir, oslo, "--per_group", "--layout=group")) == 3
    refusal = con2em("predict", f"--workdir={fitted.workdir}", NAMING_THE_ENCODER, oslo, "--per_group", status=2)
    assert "nothing names them" in refusal.stderr

    lines = [f"{path},p{i // 7},{path.parent.name if i % 2 else ''}\n" for i, path in enumerate(paths)]
    (oslo / "some.csv").write_text("path,group,label\n" + "".join(lines))
    summary = adapt(oslo / "some.csv", fitted.workdir, tmp_path / "model", backbone=BACKBONE)
    assert [summary["accuracy"][key] for key in ("labels", "groups", "drawn")] == [21, 6, False]
    assert summary["images"] == 42 and summary["unchecked"]["least_confidence"] is None


def test_the_api_takes_a_table_from_arrow(fitted, tmp_path, monkeypatch):
    fitting.skip_saving_charts(monkeypatch)
    monkeypatch.chdir(fitted.sites)
    rows = [{"path": str(path), "label": path.parts[1], "site": path.parts[0]} for path in Path().glob("*/*/*")]
    summary = fit_images(pa.Table.from_pylist(rows), tmp_path / "fit", SMALL)
    assert summary["held_out_accuracy"] == fitted.summary["held_out_accuracy"]
    oslo = pa.Table.from_pylist([{"path": str(path), "label": "blue"} for path in fitted.new_site.glob("blue/*")])
    assert evaluate(tmp_path / "fit", data=oslo, backbone=BACKBONE)["test_accuracy"] == {"table": 1}
    assert adapt(oslo, tmp_path / "fit", tmp_path / "oslo", backbone=BACKBONE)["labels"] == 14


def test_a_fit_scores_groups_and_takes_corrected_labels(fitted, tmp_path, monkeypatch):
    fitting.skip_saving_charts(monkeypatch)
    (tmp_path / "corrected.csv").write_text("path,label\neast/green/blue0.png,Blue\nnorth/blue/blue1.png,\n")
    settings = flags(SMALL | {"data.group_pattern": r"(\w+)/\w*.*/(\w+)\d\."})
    command = [
        "fit",
        fitted.sites,
        f"--workdir={tmp_path / 'fit'}",
        f"--labels={tmp_path / 'corrected.csv'}",
        *settings,
    ]
    summary = json.loads(con2em(*command, "--json").stdout)
    assert summary["held_out_accuracy"]["east"] == 1 and not summary["probably_wrong_labels"]
    assert summary["per_group"]["north"] == {"groups": 6, "accuracy": 1, "balanced_accuracy": 1}

    (tmp_path / "corrected.csv").write_text("path,label\neast/green/gone.png,blue\n")
    with pytest.raises(UserError, match=r"the data has no picture east/green/gone\.png"):
        fit_images(fitted.sites, tmp_path / "fit", SMALL | {"data.corrections": tmp_path / "corrected.csv"})
