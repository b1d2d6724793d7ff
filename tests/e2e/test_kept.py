"""`fit`, `adapt` and `export` lose nothing: not to a full disk or a kill, and nothing that others wrote."""

import itertools
import json
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from con2em_jax import UserError, adapt, export, fit_images, restore, train
from con2em_jax.base import replacing
from tests import toys
from tests.fitting import BACKBONE, NAMING_THE_ENCODER, SMALL, con2em, rows_of

KILLED = toys.REPOSITORY / "tests/killed.py"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Photos and their fit, which was made in the folder `home` beside this one."""
    home = tmp_path_factory.mktemp("kept") / "home"
    toys.write_sites(home / "sites", ("east", "lagos", "north", "oslo"), 10)
    for site in ("lagos", "oslo"):
        (home / site).mkdir()
        (home / "sites" / site).rename(home / site / "images")
    (home / "sites/east/blue/blue0.png").rename(home / "sites/east/green/blue0.png")
    fit_images(home / "sites", home / "fit", SMALL)
    return home.rename(home.with_name("made"))


@pytest.fixture
def home(made, monkeypatch):
    """The working directory, with a new copy of the photos and the fit in the place where they were made."""
    shutil.rmtree(made.with_name("home"), ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(made, made.with_name("home")))
    return Path.cwd()


def visible(folder):
    return {name: content for name, content in toys.contents(Path(folder)).items() if not str(name).startswith(".")}


def correct_and_refit():
    Path("sites/east/green/blue0.png").rename("sites/east/blue/blue0.png")
    return fit_images("sites", "fit", SMALL)


def test_a_kill_before_any_single_change_leaves_the_old_files_or_the_new(tmp_path):
    old, new, outcomes = {"a": "old", "b": "old", "stale": "old"}, {"a": "new", "b": "new", "c": "new"}, []
    for fatal in itertools.count(1):
        (folder := tmp_path / str(fatal)).mkdir()
        replacing.replace_files(folder, old | {"notes": "mine"})
        code = "from pathlib import Path; from con2em_jax.base.replacing import replace_files;"
        code += f"replace_files(Path(folder), {new | {'stale': None}})"
        events = "open,os.mkdir,os.rename,os.remove,os.rmdir"
        status = subprocess.call([sys.executable, KILLED, folder, events, str(fatal), code], timeout=60)
        replacing.complete(folder)
        found = {str(name): content.decode() for name, content in visible(folder).items()}
        assert found.pop("notes") == "mine"
        outcomes.append([old, new].index(found))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and outcomes == sorted(outcomes) and min(map(outcomes.count, (0, 1))) > 4


@pytest.mark.parametrize("command", ["fit", "adapt", "export"])
def test_a_full_disk_or_a_kill_leaves_the_old_model_or_the_new_one_whole(command, home):
    folder = home / command
    code = {
        "fit": f"con2em_jax.fit_images('sites', folder, {SMALL})",
        "adapt": f"con2em_jax.adapt('oslo/images', 'fit', folder, backbone={BACKBONE!r})",
        "export": f"con2em_jax.export('fit', folder, backbone={BACKBONE!r})",
    }[command]
    code = "import con2em_jax; " + code

    def run():
        exec(code, {"folder": folder})

    def opened():
        restore(folder, backbone=BACKBONE)
        return visible(folder)

    run()
    (folder / "mine").mkdir()
    (folder / "mine/notes.txt").write_text("mine")
    old, kept = opened(), shutil.copytree(folder, home / "kept")
    correct_and_refit()
    run()
    new = opened()
    assert old != new and new[Path("mine/notes.txt")] == b"mine"
    shutil.rmtree(folder)
    shutil.copytree(kept, folder)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, new.values())) - 1, limits[1]))  # all but one file fit
    try:
        with pytest.raises(UserError, match=rf"Cannot write to {folder}: .* saved before is intact"):
            run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert opened() == old

    if command != "export":  # all three share one writer, and this one starts soonest
        return
    for rename, expected in [(1, old), (3, new)]:  # with all written, and with one file moved into place
        toys.command([folder, "os.rename", rename, code], script=KILLED, status=-signal.SIGKILL, cwd=home, devices=4)
        assert opened() == expected
    assert not list(folder.glob(".incoming*"))


def test_notes_on_wrong_labels_outlive_refits_and_an_untouched_list_is_replaced(home):
    listed = Path("fit/wrong_labels.csv")
    first = listed.read_text()
    assert len(rows_of(first)) == 1
    assert correct_and_refit()["wrong_labels"] == listed.name and not rows_of(listed.read_text())

    listed.write_text(noted := listed.read_text() + "ask Kari about blue0\n")
    Path("sites/east/blue/blue0.png").rename("sites/east/green/blue0.png")
    for _ in range(2):
        assert "in wrong_labels_2.csv" in fit_images("sites", "fit", SMALL)["verdict"]
    assert {path.name: path.read_text() for path in Path("fit").glob("wrong*.csv")} == {
        listed.name: noted,
        "wrong_labels_2.csv": first,
    }


@pytest.mark.parametrize("title", ["", ",mine"])
def test_labels_in_another_column_are_neither_erased_nor_ignored(title, home, capsys):
    sheet = Path(adapt("oslo/images", "fit", "out", backbone=BACKBONE)["to_label"])
    header, first, second, *rest = sheet.read_text().splitlines()
    sheet.write_text(typed := "\n".join([header + title, first.replace(",,", ",blue,"), second + ",blue", *rest]))
    with pytest.raises(UserError, match=r"to_label\.csv, row 3"):
        adapt("oslo/images", "fit", "out", labels=sheet, backbone=BACKBONE)
    assert adapt("oslo/images", "fit", "out", backbone=BACKBONE)["to_label"] == "out/to_label_2.csv"
    assert sheet.read_text() == typed and "to_label.csv, row 3" in capsys.readouterr().err


def test_a_folder_is_replaced_only_from_its_own_source(home):
    def refused(folder, *command):
        before = visible(folder)
        assert "Choose a" in con2em(*command, status=2).stderr and visible(folder) == before

    settings = [f"--config.{key}={value}" for key, value in SMALL.items()]
    con2em("fit", "oslo/images", *settings)
    refused("runs/fit-images", "fit", "lagos/images", *settings)
    con2em("adapt", "oslo/images", "--workdir=fit", NAMING_THE_ENCODER)
    refused("runs/adapt-images", "adapt", "lagos/images", "--workdir=fit", NAMING_THE_ENCODER)
    refused("runs/adapt-images", "adapt", "oslo/images", "--workdir=runs/fit-images", NAMING_THE_ENCODER)
    export("fit", "model", backbone=BACKBONE)
    refused("model", "export", "--workdir=runs/fit-images", "--out=model", NAMING_THE_ENCODER)
    assert str(home).encode() not in b"".join(visible("model").values())

    correct_and_refit()
    shutil.copy("sites/north/red/red0.png", "oslo/images/one more.png")
    con2em("adapt", Path("oslo").rename("moved") / "images", "--workdir=fit", NAMING_THE_ENCODER)
    before = visible("model")
    assert visible(export(Path("fit").rename("moved fit"), "model", backbone=BACKBONE)) != before

    shutil.rmtree("moved/images")
    Path("lagos/images").rename("moved/images")  # the same path, and another site
    refused("runs/adapt-images", "adapt", "moved/images", "--workdir=moved fit", NAMING_THE_ENCODER)


def test_an_export_of_a_run_is_replaced_by_a_later_step_but_not_by_another_run(photos, tmp_path):
    for name, seed, steps in [("run", 0, 4), ("run", 0, 8), ("other", 1, 4)]:
        train(toys.config(photos, {**toys.PLAIN, "seed": seed, "train.steps": steps}, "erm"), tmp_path / name)
        if name == "run":
            assert restore(export(tmp_path / name, tmp_path / "model", steps, backbone=BACKBONE)).step == steps
    with pytest.raises(UserError, match="the export of another model"):
        export(tmp_path / "other", tmp_path / "model", backbone=BACKBONE)


def test_folders_of_the_first_format_are_replaced_only_from_their_own_source(tmp_path, monkeypatch):
    with tarfile.open(toys.REPOSITORY / "tests/stored/model_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="the export of another model"):
        export("adapted", "export")
    export("fit", "export")
    with pytest.raises(UserError, match="a model for other pictures"):
        adapt("oslo/red", "fit", "adapted")

    for path in map(Path, ["fit/model.json", "adapted/model.json", "adapted/to_label.csv"]):  # as if written here
        path.write_text(path.read_text().replace("/tmp/con2em-example", str(tmp_path)))
    path.write_text(filled := path.read_text().replace("red0.png,", "red0.png,red"))
    with pytest.raises(UserError, match="is not in"):
        adapt(toys.write_sites(tmp_path / "others", ("bergen",)) / "bergen", "fit", "bergen", labels=path)
    assert adapt("oslo", "fit", "adapted")["labels"] == 1 and path.read_text() == filled
    expected = json.loads(Path("expected.json").read_text())["fit"]["probabilities"]
    np.testing.assert_allclose(restore("adapted").probabilities(sorted(Path("oslo").glob("*/*"))), expected, atol=1e-4)
