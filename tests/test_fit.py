"""`fit`, `predict` and `export`, as an engineer uses them."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from con2em_jax import UserError, evaluate, export, fit, load_config, restore, train
from con2em_jax.cli import main
from con2em_jax.inference.predict import write_predictions
from con2em_jax.runtime import console, programs
from con2em_jax.sites.folds import Fold
from con2em_jax.storage import records
from con2em_jax.training import inputs
from tests import toys
from tests.damage import WAYS, damage

BACKBONE = toys.TINY["model.backbone"]
QUICK = {**toys.TINY, "model.weights": "none", "data.image_size": 8, "train.batch_size": 4}
QUICK |= {"train.steps": 40, "train.eval_every": 20, "train.learning_rate": 0.05, "train.average_start": 10}
HOSTILE = "=<b>red"
GROUPED = {"data.group_pattern": r"\d\."}


def quick(root, **settings):
    return load_config("folder_frozen:erm", {"data.root": str(root), **QUICK, **settings})


class Printed(NamedTuple):
    stdout: str
    stderr: str


def con2em(*arguments, status=0, out=None):
    """A command in this process, which has its programs compiled already."""
    out, said = out or io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as end:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", said)
        patch.setattr(os, "_exit", sys.exit)
        patch.setattr(console, "quieten_libraries", lambda: None)
        main.main(list(map(str, arguments)))
    assert end.value.code == status, said.getvalue()
    return Printed(out.buffer.getvalue().decode() if status == 0 else "", said.getvalue())


@pytest.fixture(scope="module")
def sites(photos, tmp_path_factory):
    """At the site "south", two classes have swapped their labels."""
    root = shutil.copytree(photos, tmp_path_factory.mktemp("fit") / "sites")
    for source, target in [("blue", "was blue"), ("green", "blue"), ("was blue", "green")]:
        (root / "south" / source).rename(root / "south" / target)
    for site in ("east", "north", "south"):
        (root / site / "red").rename(root / site / HOSTILE)
    return root


@pytest.fixture(scope="module")
def fitted(sites):
    workdir = sites.with_name("run")
    flags = [f"--config.{key}={value}" for key, value in (QUICK | GROUPED).items()]
    return workdir, con2em("fit", sites, f"--workdir={workdir}", *flags)


@pytest.fixture(scope="module")
def exported(fitted):
    return export(fitted[0], fitted[0].with_name("export"), backbone=BACKBONE)


def predicted(model, *inputs, **options):
    write_predictions(model, list(map(str, inputs)), out := io.StringIO(), **options)
    return list(csv.DictReader(io.StringIO(out.getvalue())))


def test_each_site_is_scored_by_a_model_that_never_saw_it(fitted):
    workdir, result = fitted
    summary = json.loads((workdir / "summary.json").read_text())
    assert summary["held_out_accuracy"]["south"] == pytest.approx(1 / 3)  # only the class that it labels as others do
    assert list(summary["held_out_accuracy"]) == summary["domains"] and not summary["test_accuracy"]
    assert (summary["sites"]["south"]["images"], summary["sites"]["south"]["groups"]) == (21, 7)
    assert summary["sites"]["south"]["majority_baseline"] == pytest.approx(1 / 3)
    assert summary["new_site"]["low"] < 1 / 3 < summary["new_site"]["high"]
    assert result.stdout.startswith("This model is not fit for a new site") and "south" in summary["failing_sites"]
    assert "Groups span sites, which flatters" in result.stdout
    assert result.stderr.count("Warning: Groups span sites") == 1
    targets = [records.read(workdir / "folds" / name)[0]["args"]["test_envs"] for name in summary["domains"]]
    assert targets == [[0], [1], [2]]

    page = (workdir / "report.html").read_text()
    assert "<b>red" not in page and "=&lt;b&gt;red" in page
    assert page.count("data:image/svg") == 2 and 'title="south/blue/green' in page


def test_a_fit_resumes_to_the_same_result_and_refuses_other_settings(fitted, sites, tmp_path):
    config, workdir = quick(sites, **GROUPED), tmp_path / "run"
    shutil.copytree(fitted[0] / "folds/east", workdir / "folds/east")
    before = toys.contents(workdir / "folds/east")
    summary = fit(config, workdir)
    assert toys.contents(workdir / "folds/east") == before
    assert summary["held_out_accuracy"] == json.loads((fitted[0] / "summary.json").read_text())["held_out_accuracy"]

    before = toys.contents(workdir)
    assert fit(config, workdir) == summary
    with pytest.raises(UserError, match=r"(?s)different run.*seed"):
        fit(quick(sites, seed=1), workdir)
    assert toys.contents(workdir) == before


def test_later_folds_compile_nothing_and_read_no_features(tmp_path, monkeypatch, caplog):
    compiled, reads, answers, read = [], [], Fold.answers, inputs.dataset_features

    def counting(self, shared):
        found = answers(self, shared)
        compiled.append(sum(message.startswith("Compiling") for message in caplog.messages))
        return found

    monkeypatch.setattr(Fold, "answers", counting)
    monkeypatch.setattr(inputs, "dataset_features", lambda *arguments: reads.append(1) or read(*arguments))
    monkeypatch.setattr(programs, "MOST", 10**6)  # earlier tests have left programs
    with jax.log_compiles():
        fit(quick(toys.write_sites(tmp_path / "sites", "abcde", 2), **{"train.steps": 2}), tmp_path / "run")
    assert compiled[0] > 0 and compiled == compiled[:1] * 5
    assert len(reads) == 1


def test_near_duplicates_in_two_later_sites_are_not_scored(root, tmp_path):
    smooth = Image.fromarray(np.random.default_rng(1).integers(0, 255, (6, 6, 3), np.uint8)).resize((96, 96))
    smooth.save(root / "north/red/same.png")
    smooth.save(root / "south/red/same.jpg", quality=90)
    summary = fit(quick(root, **{"train.steps": 2}), tmp_path / "run")
    assert summary["copies"] == {"north": 1, "south": 1}
    assert [site["images"] for site in summary["sites"].values()] == [21, 21, 21]


def test_notes_in_the_wrong_labels_of_a_trained_fit_outlive_a_new_estimate(fitted, sites, tmp_path):
    workdir = shutil.copytree(fitted[0], tmp_path / "run")
    notes = (workdir / "wrong_labels.csv").read_text() + "Ask Ada.\n"
    (workdir / "wrong_labels.csv").write_text(notes)
    (workdir / "report.html").unlink()
    fit(quick(sites, **GROUPED), workdir)
    assert (workdir / "wrong_labels.csv").read_text() == notes and (workdir / "report.html").exists()


def test_finetuning_trains_the_encoder_and_learns(photos, tmp_path):
    flags = [
        f"--config.{key}={value}" for key, value in (QUICK | {"data.colour_jitter": 0, "data.greyscale": 0}).items()
    ]
    printed = con2em("fit", photos / "east", f"--workdir={tmp_path}", "--finetune", "--json", *flags)
    first, last = records.read(tmp_path)
    assert json.loads(printed.stdout)["val_accuracy"] == 1 and last["loss"] < first["loss"] / 2
    bias = restore(tmp_path, backbone=BACKBONE).network.variables["params"]["encoder"]["Dense_0"]["bias"]
    assert np.abs(bias).max() > 0.05  # it began at 0


def assert_mended(fitted, sites, workdir, name, way, capsys):
    """Damages a file of a fit, runs that again, and returns what was said."""
    damage(workdir / (name := Path(name)), way)
    damaged = (workdir / name).read_bytes() if way != "missing" else None
    capsys.readouterr()
    assert fit(quick(sites, **GROUPED), workdir) == json.loads((fitted / "summary.json").read_text())
    said = capsys.readouterr().err
    assert damaged is None or name.name == "done" or damaged in toys.contents(workdir).values(), "it was not kept"
    assert (workdir / "config.json").read_text() == (fitted / "config.json").read_text()
    assert toys.untimed_records(workdir / "folds/east") == toys.untimed_records(fitted / "folds/east")
    return said


def test_damage_to_a_file_of_a_fit_is_named_and_mended(fitted, sites, tmp_path, capsys):
    """Set CON2EM_DAMAGE=all to try every file in every way."""
    original, everything = fitted[0], sorted(toys.contents(fitted[0]))
    unchecked = {"checkpoints", "code", "report.html", "wrong_labels.csv"}  # the last three are the user's to change
    small = [name for name in everything if not unchecked & {*name.parts} and not name.match("events.*")]
    last = [name for name in everything if name.parts[:2] == ("checkpoints", "40") and name.suffix != ".npz"]
    if os.environ.get("CON2EM_DAMAGE") == "all":
        cases = list(itertools.product(everything, WAYS))
    else:
        chosen = [name for name in small if str(name.parent) in (".", "folds/east")] + [last[0], last[-1]]
        cases = list(zip(chosen, itertools.cycle(WAYS)))
    harmless = [("done", "empty"), *(("dropped", way) for way in WAYS if way != "missing")]  # they still mark
    for index, (name, way) in enumerate(cases):
        workdir = shutil.copytree(original, tmp_path / str(index))
        said = assert_mended(original, sites, workdir, name, way, capsys)
        if name in small + last and (name.name, way) not in harmless:
            assert name.name in said, (name, way, said)
        if name in last:
            toys.assert_same_run(workdir, original)
        elif name in small and name.name not in ("results.jsonl", "done", "dropped"):  # the first two hold timings
            assert (workdir / name).read_bytes() == (original / name).read_bytes()
        else:  # nothing reads it, or the model needs it and is mended
            restore(workdir, backbone=BACKBONE)


@pytest.mark.parametrize(
    ("name", "way"), [("answers.npz", "flipped"), ("config.json", "cut"), ("results.jsonl", "cut")]
)
def test_a_damaged_fold_is_the_only_one_redone(fitted, sites, tmp_path, capsys, name, way):
    workdir = shutil.copytree(fitted[0], tmp_path / "run")
    said = assert_mended(fitted[0], sites, workdir, f"folds/east/{name}", way, capsys)
    assert f"folds/east/{name} is " in said and said.count("Step 40: ") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_output_onto_a_full_disk_gets_a_message(exported, photos):
    for command in [("predict", f"--workdir={exported}", photos), ("data", "check", photos, "--json"), ("--help",)]:
        with contextlib.suppress(OSError), Path("/dev/full").open("w") as full:  # closing it fails too
            said = con2em(*command, status=2, out=full).stderr
        assert said.splitlines()[-1].startswith("Error: Cannot write the output: No space left on device.")


@pytest.mark.parametrize("form", ["class folders", "manifest"])
def test_one_site_gives_a_model_and_no_estimate(form, photos, tmp_path):
    root = photos / "east"
    if form == "manifest":
        rows = "".join(f"{path},{path.parent.name}\n" for path in root.glob("*/*"))
        (root := tmp_path / "list.csv").write_text("path,label\n" + rows)
    summary = fit(quick(root), tmp_path / "run")
    assert (summary["held_out_accuracy"], summary["new_site"], summary["val_accuracy"]) == ({}, None, 1)
    assert "no estimate for a new site" in (tmp_path / "run/report.html").read_text()


def test_predictions_are_calibrated_and_an_export_gives_the_same(fitted, exported, photos, tmp_path):
    paths = sorted(photos.glob("east/*/*"))
    calibrated = restore(fitted[0], backbone=BACKBONE).probabilities(paths)
    np.testing.assert_allclose(restore(exported).probabilities(paths), calibrated, atol=1e-6)

    temperature = json.loads((fitted[0] / "summary.json").read_text())["calibration"]["temperature"]
    raw = dataclasses.replace(restore(fitted[0], backbone=BACKBONE), temperature=1).probabilities(paths)
    assert temperature > 1.5
    np.testing.assert_allclose(softmax(np.log(raw) / temperature, axis=1), calibrated, atol=1e-5)

    function = jax.export.deserialize(bytearray((exported / "model.jax").read_bytes()))
    pixels = np.stack([Image.open(path).resize((8, 8), Image.Resampling.BILINEAR) for path in paths])
    for count in (1, 21):
        np.testing.assert_allclose(softmax(function.call(pixels[:count]), axis=1), calibrated[:count], atol=1e-6)


def test_the_calibration_outlives_the_estimate_which_the_same_fit_makes_again(fitted, sites, tmp_path, capsys):
    workdir, paths = shutil.copytree(fitted[0], tmp_path / "run"), sorted(sites.glob("east/*/*"))
    calibrated, estimate = restore(workdir, backbone=BACKBONE).probabilities(paths), workdir / "estimate.json"
    estimate.unlink()
    np.testing.assert_array_equal(restore(workdir, backbone=BACKBONE).probabilities(paths), calibrated)

    estimate.write_text('{"steps": 40, "calib')
    np.testing.assert_array_equal(restore(workdir, backbone=BACKBONE).probabilities(paths), calibrated)
    with pytest.raises(UserError, match="Run the same `con2em fit` again"):
        evaluate(workdir, backbone=BACKBONE)
    config = quick(sites, **GROUPED)
    fit(config, workdir)
    assert estimate.read_text() == (fitted[0] / "estimate.json").read_text()

    config.train.steps = 41
    train(config, workdir)
    assert "no longer calibrated" in capsys.readouterr().err


def test_only_new_pictures_are_encoded_whatever_their_labels_and_whichever_command_asks(root, tmp_path, encoded):
    shutil.rmtree(root / "north")
    config = quick(root, **{"data.cache_dir": str(tmp_path / "cache"), "train.steps": 20})
    fit(config, tmp_path / "first")
    assert encoded == [42]

    (root / "east/red/red0.png").rename(root / "east/blue/was red.png")
    fit(config, tmp_path / "corrected")
    assert encoded == [42]

    more = sorted(toys.write_sites(tmp_path / "more", sites="abcde").glob("[de]/*/*"))
    for index, path in enumerate(more[:20]):
        shutil.copy(path, root / "south" / path.parent.name / f"new{index}.png")
    fit(config, tmp_path / "added")
    assert encoded == [42, 20]

    restore(tmp_path / "added", backbone=BACKBONE).probabilities(more[:25])
    evaluate(tmp_path / "added", data=tmp_path / "more/e", backbone=BACKBONE)
    assert encoded == [42, 20, 5, 17]


def test_predict_streams_csv_and_names_what_it_cannot_read(exported, photos, tmp_path):
    inbox = shutil.copytree(photos / "east", tmp_path / "-in box")
    (inbox / "red/cut.png").write_bytes((inbox / "red/red0.png").read_bytes()[:60])
    (inbox / "notes.txt").write_text("no image")
    os.mkfifo(inbox / "pipe.jpg")
    shutil.copy(inbox / "red/red0.png", inbox / 'a, "b"\nü.PNG')
    with contextlib.chdir(tmp_path):
        result = con2em("predict", f"--workdir={exported}", "--", "-in box", "gone.png")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert list(rows[0]) == ["path", "label", "probability"] and len(rows) == 22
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


def test_an_export_replaces_only_an_export_and_knows_when_it_is_damaged(fitted, exported, tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="not an export's"):
        export(fitted[0], tmp_path, backbone=BACKBONE)
    copy = shutil.copytree(exported, tmp_path / "copy")
    (copy / "model.jax").write_bytes((copy / "model.jax").read_bytes()[:-1])
    with pytest.raises(UserError, match="damaged"):
        restore(copy)
    assert restore(export(fitted[0], copy, backbone=BACKBONE)).classes == [HOSTILE, "blue", "green"]
