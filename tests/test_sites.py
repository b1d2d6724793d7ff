"""The default `fit`, its verdict, `--unknown` and `adapt`, as an engineer uses them."""

import csv
import dataclasses
import io
import itertools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from con2em_jax import UserError, adapt, evaluate, export, fit_images, restore
from con2em_jax.data.images.decoding import digest
from con2em_jax.sites import fit as recipes
from con2em_jax.storage import models
from tests import toys
from tests.test_fit import HOSTILE, con2em, predicted

BACKBONE = toys.TINY["model.backbone"]
SMALL = {**toys.TINY, "model.weights": "none", "data.image_size": 8}
OWN = f"--config.model.backbone={BACKBONE}"


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Three sites, one with a wrong label, and beside them a fourth."""
    root = toys.write_sites(tmp_path_factory.mktemp("solved") / "sites", ("east", "north", "oslo", "south"), 14)
    for site in root.iterdir():
        (site / "red").rename(site / HOSTILE)
    (root / "oslo").rename(root.with_name("oslo"))
    (root / "east/blue/blue0.png").rename(root / "east/green/blue0.png")
    return root


@pytest.fixture(scope="module")
def fitted(sites):
    workdir = sites.with_name("fit")
    return workdir, con2em(
        "fit", sites, f"--workdir={workdir}", *(f"--config.{key}={own}" for key, own in SMALL.items())
    )


@pytest.fixture
def oslo(sites, tmp_path):
    return shutil.copytree(sites.with_name("oslo"), tmp_path / "oslo")


def test_a_fit_opens_with_its_verdict_and_lists_the_wrong_label(fitted):
    workdir, printed = fitted
    summary, page = json.loads((workdir / "summary.json").read_text()), (workdir / "report.html").read_text()
    assert printed.stdout.startswith(summary["verdict"]) and summary["fitness"] == "fit"
    assert "It beats that at every site" in summary["verdict"] and "\nAlso: check 1 label" in summary["verdict"]
    assert summary["held_out_balanced_accuracy"] == pytest.approx({"east": (2 + 14 / 15) / 3, "north": 1, "south": 1})
    assert list(summary["rehearsal"]["sites"]) == list(summary["held_out_choice"]) == ["east", "north", "south"]

    (suspect,) = rows_of((workdir / "wrong_labels.csv").read_text())
    assert (suspect["path"], suspect["label"], suspect["suggested"]) == ("east/green/blue0.png", "green", "blue")
    assert page.index("This model is fit") < page.index("<table") and 'title="east/green/blue0.png"' in page
    assert "<b>red" not in page and "=&lt;b&gt;red" in page
    assert evaluate(workdir)["by_domain"]["north"]["accuracy"] == 1


def test_a_second_fit_encodes_nothing_and_names_the_site_that_fails(fitted, sites, tmp_path, encoded):
    root = shutil.copytree(sites, tmp_path / "sites")
    workdir = shutil.copytree(fitted[0], tmp_path / "fit")
    assert fit_images(root, workdir, SMALL) == json.loads((fitted[0] / "summary.json").read_text())
    for source, target in [("blue", "was blue"), ("green", "blue"), ("was blue", "green")]:
        (root / "south" / source).rename(root / "south" / target)
    summary = fit_images(root, workdir, SMALL)
    assert summary["fitness"] == "unfit" and "south" in summary["failing_sites"] and not encoded
    assert "south (33% against 33%)" in summary["verdict"]
    assert "too wide to mean anything" in (workdir / "report.html").read_text()

    with pytest.raises(UserError, match="a model for other images"):
        fit_images(sites.with_name("oslo"), workdir, SMALL)
    with pytest.raises(UserError, match="holds other files"):
        fit_images(root, root, SMALL)


def test_one_site_gives_a_model_and_says_that_it_cannot_judge_it(oslo, tmp_path):
    summary = fit_images(oslo, tmp_path / "fit", SMALL)
    assert (summary["fitness"], summary["new_site"], summary["val_accuracy"]) == ("unknown", None, 1)
    assert "add a second site" in summary["verdict"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_classes_that_one_site_alone_has_count_as_mistakes_but_not_as_wrong_labels(sites, tmp_path):
    root = shutil.copytree(sites, tmp_path / "sites", ignore=shutil.ignore_patterns("east"))
    for name in ("green", HOSTILE):
        shutil.rmtree(root / "north" / name)
    summary = fit_images(root, tmp_path / "fit", SMALL)
    assert summary["held_out_accuracy"] == pytest.approx({"north": 1, "south": 1 / 3})
    assert summary["failing_classes"] == [HOSTILE, "green"] and not summary["probably_wrong_labels"]
    assert summary["cautions"][0].startswith("Only one site has")


def test_a_trainers_setting_or_a_trained_directory_selects_the_quick_recipe(photos, tmp_path, monkeypatch):
    (tmp_path / "trained/folds").mkdir(parents=True)
    monkeypatch.setattr(recipes, "fit", lambda config, workdir: config.model.backbone)
    monkeypatch.setattr(recipes, "fit_solved", lambda configs, workdir: "solved")
    assert fit_images(photos, tmp_path, SMALL) == "solved"
    assert (
        fit_images(photos, tmp_path, {"train.steps": 5}) == fit_images(photos, tmp_path / "trained") == "dinov2_small"
    )
    with pytest.raises(UserError, match="--encoders is for the default recipe"):
        fit_images(photos, tmp_path, {"train.steps": 5}, encoders=["a/b"])
    with pytest.raises(UserError, match=r"Did you mean 'model\.prompt'"):
        fit_images(photos, tmp_path, {"model.promt": "a {}"})


def test_foreign_pictures_are_marked_however_few_they_are(fitted, oslo, tmp_path):
    (foreign := tmp_path / "foreign").mkdir()
    for index in range(20):
        Image.new("RGB", (9, 9), (255, 255 - index, 255)).save(foreign / f"{index}.png")
    marked = rows_of(con2em("predict", f"--workdir={fitted[0]}", OWN, "--unknown", oslo, foreign).stdout)
    assert [row["unknown"] for row in marked[42:]] == ["yes"] * 20
    assert sum(row["unknown"] == "yes" for row in marked[:42]) <= 4
    scores = restore(fitted[0], backbone=BACKBONE).unknown([row["path"] for row in marked])
    assert (scores > 1).tolist() == [row["unknown"] == "yes" for row in marked]

    familiar = [row["path"] for row in marked if row["unknown"] == "no"]
    plain = con2em("predict", f"--workdir={fitted[0]}", OWN, *familiar, foreign / "0.png")
    assert plain.stdout.startswith("path,label,probability,unknown\n") and "Warning: 1 of " in plain.stderr
    assert [row["unknown"] for row in rows_of(plain.stdout)] == ["no"] * len(familiar) + ["yes"]
    assert "foreign" not in con2em("predict", f"--workdir={fitted[0]}", OWN, *familiar).stderr
    adapt(foreign, fitted[0], tmp_path / "adapted", backbone=BACKBONE)  # which is no evidence that they belong
    assert restore(tmp_path / "adapted", backbone=BACKBONE).unknown(foreign.iterdir()).min() > 1
    with pytest.raises(UserError, match="keeps nothing of its training pictures"):
        predicted(dataclasses.replace(restore(fitted[0], backbone=BACKBONE), cells=None), oslo, unknown=True)


def test_adapt_asks_for_labels_learns_from_them_and_never_overwrites_them(fitted, oslo, tmp_path, capsys):
    out, paths = tmp_path / "model", sorted(oslo.glob("*/*"))
    command = ["adapt", oslo, f"--workdir={fitted[0]}", f"--out={out}", OWN]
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
    summary = adapt(moved, fitted[0], out, labels=out / "to_label.csv", backbone=BACKBONE)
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


def fill(sheet, saved=None, columns=None, path_of=str):
    """Writes in the names of the pictures' folders, and returns the rows."""
    rows = rows_of(Path(sheet).read_text())
    with Path(saved or sheet).open("w", newline="") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row | {"label": Path(row["path"]).parent.name, "path": path_of(row["path"])} for row in rows)
    return rows


def test_a_site_with_uneven_classes_keeps_its_answers_without_evidence_and_with_true_evidence(fitted, oslo, tmp_path):
    for path in [*oslo.glob("green/*[1-9].png"), *oslo.glob("*red/*[5-9].png"), *oslo.glob("*red/red1?.png")]:
        path.unlink()
    paths = sorted(oslo.glob("*/*"))
    before = restore(fitted[0], backbone=BACKBONE).probabilities(paths)

    def after(name, *flags):
        con2em("adapt", oslo, f"--workdir={fitted[0]}", f"--out={tmp_path / name}", OWN, *flags)
        return restore(tmp_path / name, backbone=BACKBONE).probabilities(paths)

    np.testing.assert_allclose(after("plain"), before, atol=1e-6)
    fill(tmp_path / "plain/to_label.csv")
    np.testing.assert_allclose(after("plain", f"--labels={tmp_path}/plain/to_label.csv"), before, atol=1e-6)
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
def test_faulty_shares_are_explained(shares, message, fitted, sites, tmp_path):
    with pytest.raises(UserError, match=message):
        adapt(sites.with_name("oslo"), fitted[0], tmp_path / "out", shares=shares, backbone=BACKBONE)
    assert not (tmp_path / "out").exists()


def test_one_sites_labels_never_teach_anothers_files_of_the_same_names(fitted, oslo, sites, tmp_path):
    bergen = shutil.copytree(sites / "north", tmp_path / "bergen")
    sheet = adapt(oslo, fitted[0], tmp_path / "model", backbone=BACKBONE)["to_label"]

    def relative(path):
        return Path(path).relative_to(oslo)

    tables = {
        tmp_path / "mailed.csv": (None, relative),
        tmp_path / "absolute.csv": (["path", "label"], str),
        tmp_path / "beside.csv": (["path", "label"], lambda path: "oslo" / relative(path)),
        oslo / "inside.csv": (["path", "label"], relative),
        Path(sheet): (["path", "label"], relative),
    }
    for index, (table, form) in enumerate(tables.items()):
        fill(sheet, table, *form)
        with pytest.raises(UserError, match=r"is not in .*bergen, by its content"):
            adapt(bergen, fitted[0], tmp_path / "refused", labels=table, backbone=BACKBONE)
        assert adapt(oslo, fitted[0], tmp_path / str(index), labels=table, backbone=BACKBONE)["labels"] == 20

    fill(tmp_path / "mailed.csv", edited := tmp_path / "edited.csv", path_of=lambda _: "blue/blue1.png")
    with pytest.raises(UserError, match="and its fingerprint are different pictures"):
        adapt(oslo, fitted[0], tmp_path / "refused", labels=edited, backbone=BACKBONE)

    for index, path in enumerate(sorted(oslo.glob("*/*"))):
        path.rename(oslo / f"renamed {index}.png")
    assert adapt(oslo, fitted[0], tmp_path / "new", labels=tmp_path / "mailed.csv", backbone=BACKBONE)["labels"] == 20


def test_a_second_round_remembers_the_first_whichever_model_it_is_given(fitted, oslo, tmp_path):
    (oslo / "green").rename(oslo / "was green")  # this site swaps two names, so that the labels change the model
    (oslo / "blue").rename(oslo / "green")
    (oslo / "was green").rename(oslo / "blue")
    out, first, second = tmp_path / "out", tmp_path / "first.csv", tmp_path / "second.csv"
    asked = fill(adapt(oslo, fitted[0], out, backbone=BACKBONE)["to_label"], first)
    asked += fill(adapt(oslo, fitted[0], out, labels=first, backbone=BACKBONE)["to_label"], second)
    adapt(oslo, fitted[0], tmp_path / "at once", labels=[first, second], backbone=BACKBONE)
    expected = (tmp_path / "at once/head.safetensors").read_bytes()
    assert expected != (out / "head.safetensors").read_bytes()

    again = shutil.copytree(out, tmp_path / "again")
    for model, folder in [(out, tmp_path / "new"), (again, again), (fitted[0], out)]:
        summary = adapt(oslo, model, folder, labels=second, backbone=BACKBONE)
        assert summary["labels"] == 40 and (folder / "head.safetensors").read_bytes() == expected
        assert len({row["path"] for row in asked + rows_of(Path(summary["to_label"]).read_text())}) == 42


@pytest.mark.parametrize(("labelled", "is_advised"), [(0.7, False), (0.9, True)])
def test_adapt_advises_labels_only_where_the_rehearsal_showed_a_gain(labelled, is_advised, tmp_path, monkeypatch):
    with tarfile.open(toys.REPOSITORY / "tests/stored/model_v2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    rehearsed = models.read_index(Path("fit")) | {"rehearsal": {"as_it_is": 0.8, "labelled": labelled}}
    models.FORMAT.write(Path("fit/model.json"), rehearsed)
    for model in ("fit", export("fit")):
        assert ("--labels" in con2em("adapt", "oslo", f"--workdir={model}").stdout) == is_advised


def smooth(seed):
    """A picture with enough structure to have lookalikes."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (6, 6, 3), np.uint8)).resize((48, 48))


def test_copies_across_sites_count_in_no_score(fitted, sites, tmp_path):
    root = shutil.copytree(sites, tmp_path / "sites")
    shutil.copytree(root / "north/blue", root / "backup/blue")
    smooth(1).save(root / "east/blue/same.png")
    smooth(1).save(root / "south/green/same.jpg", quality=90)
    summary = fit_images(root, tmp_path / "fit", SMALL)
    assert summary["copies"] == {"backup": 14, "east": 1, "north": 14, "south": 1} and not summary["cautions"]
    assert {name: site["images"] for name, site in summary["sites"].items()} == {"east": 42, "north": 28, "south": 42}
    assert summary["held_out_accuracy"] == {"east": 41 / 42, "north": 1, "south": 1}
    assert list(evaluate(tmp_path / "fit")["by_domain"]) == ["east", "north", "south"]
    assert "none to score at backup" in (tmp_path / "fit/report.html").read_text()

    for name in ("a", "b"):
        shutil.copytree(sites / "north", tmp_path / "twins" / name)
    twins = fit_images(tmp_path / "twins", tmp_path / "of twins", SMALL)
    assert (twins["fitness"], twins["new_site"]) == ("unknown", None) and "copies of one" in twins["verdict"]


def test_a_fixed_cameras_shots_are_scored_and_a_copy_among_them_is_not(tmp_path):
    rng, view = np.random.default_rng(0), np.asarray(smooth(2)) * 0.7 + 30
    for site, (name, tint), index in itertools.product("abc", {"dent": (20, 0, 0), "ok": (0, 0, 20)}.items(), range(8)):
        (folder := tmp_path / "sites" / site / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(view + tint + rng.uniform(-12, 12, view.shape))).save(folder / f"{index}.png")
    Image.open(tmp_path / "sites/a/ok/0.png").point(lambda level: level - level % 2 * (level < 99)).save(
        folder / "8.png"
    )
    summary = fit_images(tmp_path / "sites", tmp_path / "fit", SMALL)
    assert summary["copies"] == {"a": 1, "c": 1} and [site["images"] for site in summary["sites"].values()] == [
        15,
        16,
        16,
    ]


def test_adapt_takes_no_hint_from_the_folders_names(fitted, oslo, tmp_path):
    (flat := tmp_path / "flat/blue").mkdir(parents=True)
    for index, path in enumerate(sorted(oslo.glob("*/*"))):
        shutil.copy(path, flat / f"{index:02}.png")
    for root in (oslo, flat.parent):
        adapt(root, fitted[0], tmp_path / f"of {root.name}", shares="even", backbone=BACKBONE)
    assert (tmp_path / "of oslo/head.safetensors").read_bytes() == (tmp_path / "of flat/head.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\nblue/blue1.png,blu", "row 2: Unknown class 'blu'. Did you mean 'blue'"),
        ("path,label\nblue/gone.png,blue", "row 2: blue/gone.png is no readable image"),
        ("path,label\nblue/blue1.png,blue\nblue/blue1.png,green", "row 3: .* has another label"),
        ("path,label\nblue/blue1.png,", "has no labels"),
        ("picture,kind\nblue/blue1.png,blue", "needs the columns"),
    ],
)
def test_a_faulty_label_file_is_explained(content, message, fitted, sites, tmp_path):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        adapt(sites.with_name("oslo"), fitted[0], tmp_path / "out", labels=tmp_path / "labels.csv", backbone=BACKBONE)


def test_a_fit_is_safe_from_adapt_runs_no_file_unasked_and_knows_when_it_is_damaged(fitted, oslo, tmp_path):
    copy = shutil.copytree(fitted[0], tmp_path / "copy")
    for out, message in [(copy, "holds a fit"), (fitted[0], "would replace"), (oslo, "holds other files")]:
        with pytest.raises(UserError, match=message):
            adapt(oslo, fitted[0], out, backbone=BACKBONE)
    with pytest.raises(UserError, match="can't make us run a file"):
        restore(copy)
    (copy / "head.safetensors").write_bytes((copy / "head.safetensors").read_bytes()[:-1])
    with pytest.raises(UserError, match=r"head\.safetensors is missing or damaged"):
        restore(copy, backbone=BACKBONE)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_model_and_its_export_answer_as_they_did(version, tmp_path, monkeypatch):
    with tarfile.open(toys.REPOSITORY / f"tests/stored/model_v{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected, paths = json.loads(Path("expected.json").read_text()), sorted(Path("oslo").glob("*/*"))
    adapt("oslo", "export", "adapted now", shares="even")
    for folder, name in [("fit", "fit"), ("export", "fit"), ("adapted", "adapted"), ("adapted now", "adapted")]:
        np.testing.assert_allclose(restore(folder).probabilities(paths), expected[name]["probabilities"], atol=1e-4)
        np.testing.assert_allclose(restore(folder).unknown(paths), expected[name]["unknown"], rtol=1e-3)
