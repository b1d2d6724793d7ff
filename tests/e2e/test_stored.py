"""What earlier releases stored keeps opening, goes on where it can, and gives the answers that it gave."""

import json
import os
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from con2em_jax import UserError, evaluate, export, load_config, restore, train
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.config.setting import Setting
from con2em_jax.methods import IN_THE_PAPER, find_method
from con2em_jax.reports.document import Report
from con2em_jax.storage import code, details, records
from con2em_jax.storage.identity import GAINED_SETTINGS, Identity
from con2em_jax.sweeps.local import Local
from con2em_jax.sweeps.sweep import Sweep
from tests import toys

STORED = toys.REPOSITORY / "tests/stored"
RELEASES, MODELS, COMBINATIONS = (  # from the scripts there
    sorted(path.name.removesuffix(".tar.xz") for path in STORED.glob(f"{kind}_*.tar.xz"))
    for kind in ("release", "model", "combination")
)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for path in STORED.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder / path.name.removesuffix(".tar.xz"), filter="data")
    return folder


@pytest.fixture
def enter(unpacked, monkeypatch):
    """Moves into a copy of an archive's content, and returns the answers that were stored with it.

    Each copy takes the place of the last, since a user's file shares its programs only while it keeps its path.
    """

    def enter(name):
        large, copy = shutil.ignore_patterns("resnet_export"), unpacked / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        monkeypatch.chdir(shutil.copytree(unpacked / name, copy, ignore=large))
        return json.loads(next(Path().glob("*.json")).read_text())

    return enter


def probabilities(workdir, **files):
    return restore(workdir, **files).probabilities(sorted(Path("photos").glob("south/*/*")))


def upgrade_imports(file):
    """The changelog's step for a copy of a method file of release 0.1."""

    def public(match):
        homes = dict.fromkeys(match[1].split(", "), "con2em_jax.methods.kit") | {"Setting": "con2em_jax"}
        return "\n".join(f"from {home} import {name}" for name, home in homes.items())

    old = Path(file).read_text()
    Path(file).write_text(re.sub(r"from con2em_jax\.(?:settings|models\.\w+) import (.*)", public, old))


def opened_sweep():
    return Sweep.open("sweep.py", {}, {}, Path("sweep"))


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((release, "run") for release in RELEASES),
        ("release_0.1.0", "copied_method"),
        *(("release_0.2.0", name) for name in ("copied_method", "frozen", "scans")),
    ],
)
def test_a_run_goes_on_to_the_losses_that_it_would_have_had(release, name, enter, capsys):
    expected = enter(release)
    upgrade_imports("my_coral.py")
    train(load_config(*expected["configs"][name]), name)
    losses = [line["loss"] for line in records.read(Path(name))]
    np.testing.assert_allclose(losses, expected["losses"][name], rtol=1e-4)
    said = capsys.readouterr().err
    assert "Resuming from step 4" in said
    assert "has changed" not in said and ("can't check its code" in said) == (release == "release_0.1.0")


@pytest.mark.parametrize("release", RELEASES)
def test_runs_fits_and_exports_predict_as_they_did(release, enter, capsys):
    expected = enter(release)
    for name, backbone in [("run", "tiny.py"), ("fit", "tiny.py"), ("export", None)]:
        np.testing.assert_allclose(probabilities(name, backbone=backbone), expected["probabilities"][name], atol=1e-5)
    assert evaluate("fit", root="photos", backbone="tiny.py").items() >= expected["fit"].items()
    assert "has changed" not in capsys.readouterr().err

    Path("tiny.py").write_text(Path("tiny.py").read_text().replace("tanh", "sin"))
    if Path("run/code").exists():
        with pytest.raises(UserError, match=r"tiny\.py has changed"):
            restore("run", backbone="tiny.py")
    else:  # an earlier run has no copy to go back to, and must still open
        restore("run", backbone="tiny.py")
        warning = "can't check its code" if release == "release_0.1.0" else "tiny.py has changed"
        assert warning in capsys.readouterr().err


@pytest.mark.parametrize("release", RELEASES)
def test_an_export_of_our_encoder_predicts_as_it_did_with_its_function_or_its_weights(release, unpacked, enter):
    expected = enter(release)["probabilities"]["resnet_export"]
    assert np.ptp(expected, axis=0).max() > 1e-3  # the answers depend on the pictures
    stored = unpacked / release / "resnet_export"
    for lost in ["model.jax", "model.safetensors"] if (stored / "model.jax").exists() else ["model.jax"]:
        without = shutil.ignore_patterns(lost)
        shutil.copytree(stored, f"no {lost}", ignore=without, copy_function=os.link)
        np.testing.assert_allclose(probabilities(f"no {lost}"), expected, atol=1e-5)


def test_an_earlier_export_is_replaced_by_its_own_model_alone_and_its_files_go(enter):
    expected = enter("release_0.1.0")
    assert restore("export").reading.rule == "0.1"
    Path("export/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="the export of another model"):
        export("run", "export", backbone="tiny.py")
    export("fit", "export", backbone="tiny.py")
    assert sorted(map(str, toys.contents(Path("export")))) == ["model.jax", "model.json", "model_card.md", "notes.txt"]
    np.testing.assert_allclose(probabilities("export"), expected["probabilities"]["export"], atol=1e-5)


@pytest.mark.parametrize("archive", MODELS)
def test_a_solved_model_its_adaptation_and_its_export_answer_as_they_did(archive, enter):
    expected, paths = enter(archive), sorted(Path("oslo").glob("*/*"))
    export("adapted", "exported now")
    for folder, name in [("fit", "fit"), ("export", "fit"), ("adapted", "adapted"), ("exported now", "adapted")]:
        model = restore(folder)
        np.testing.assert_allclose(model.probabilities(paths), expected[name]["probabilities"], atol=1e-4)
        np.testing.assert_allclose(model.unknown(paths), expected[name]["unknown"], rtol=1e-3)
    assert evaluate("fit").items() >= json.loads(Path("fit/summary.json").read_text()).items()


@pytest.mark.parametrize("archive", COMBINATIONS)
def test_an_ensemble_and_its_export_answer_as_they_did(archive, enter, photos):
    expected, paths = enter(archive), sorted(photos.glob("south/*/*0.png"))
    for model in map(restore, ["ensemble", "export"]):
        np.testing.assert_allclose(model.logits([model.load(path) for path in paths]), expected, atol=1e-4)
    assert re.search("Con2EM.* ensemble", Report.of(Path("ensemble")).as_text())


def test_a_trained_fit_of_version_1_never_predicts_without_its_calibration(enter):
    expected = enter("release_0.1.0")
    Path("fit/estimate.json").unlink()
    np.testing.assert_allclose(probabilities("fit", backbone="tiny.py"), expected["probabilities"]["fit"], atol=1e-5)
    Path("fit/summary.json").write_text("{")
    with pytest.raises(UserError, match=r"lost its calibration\. Run the same `con2em fit` again"):
        restore("fit", backbone="tiny.py")


@pytest.mark.parametrize("release", ["release_0.1.0", "release_0.2.0"])
def test_a_sweep_goes_on_to_the_table_that_it_would_have_had(release, enter):
    expected, sweep = enter(release), opened_sweep()
    assert list(sweep.states.values()) == ["done", "waiting"]
    sweep.run(Local(Path("sweep"), None), busy=())
    table = json.loads(Report.of(Path("sweep")).as_json())["tables"][0]
    if "metric" not in expected["table"]:  # release 0.1 lacked these keys, and did not say that one target is not all
        assert table["caveats"].pop()["kind"] == "targets"
        assert table.pop("metric") == "accuracy" and table["rows"][0].pop("worst")
    if "changes" not in expected["table"]["rows"][0]:  # release 0.2 lacked these too
        assert "no colour jitter" in table["rows"][0].pop("changes")
        assert all(caveat.pop("mark") for caveat in table["caveats"])
    assert table["rows"][0].pop("log_loss")["n"] == table["rows"][0].pop("calibration_error")["n"] == 1  # the new run's
    assert table == expected["table"]


def test_the_data_sets_that_an_earlier_sweep_had_not_begun_get_its_defaults_too(enter):
    enter("release_0.2.0")
    planned = Sweep.open("sweep.py", {"datasets": "folder,folder_frozen"}, {}, Path("sweep")).jobs
    assert {(job.dataset, job.settings["data.flip"]) for job in planned} == {("folder", True), ("folder_frozen", True)}


def test_runs_from_before_and_after_a_new_setting_are_one_candidate(enter, monkeypatch):
    enter("release_0.1.0")
    monkeypatch.setitem(SETTINGS, "train.novelty", Setting(0.5))
    config = Identity.read(Path("run")).config
    config.data.root, config.model.backbone = "photos", "tiny.py"
    train(config, "both/new")

    def drop_settings(content):
        del content["config"]["train"]["novelty"], content["config"]["method"]["tied"]

    toys.amend_identity(shutil.copytree("both/new", Path("both/old")), drop_settings)
    assert "Search: 1 setting." in Report.of(Path("both")).as_text()


@pytest.mark.parametrize("name", [name for name in IN_THE_PAPER if name != "con2em_l"])  # which must be copied anew
def test_a_released_method_keeps_its_identity_and_a_copy_of_its_file_works_with_new_imports(name, tmp_path):
    with zipfile.ZipFile(STORED / "methods_v1.zip") as archive:
        upgrade_imports(file := archive.extract(f"methods/{name}.py", tmp_path))
    copy = find_method(file)
    today = find_method(name)
    assert (copy.title, copy.defaults_on("pacs").keys() <= today.defaults_on("pacs").keys()) == (today.title, True)
    for dataset in ("pacs", "domain_net", "digits"):
        assert copy.defaults_on(dataset).items() <= today.defaults_on(dataset).items()
        assert copy.searches_on(dataset).keys() <= today.searches_on(dataset).keys()
    # A report can only know what older runs had if each later setting is listed.
    assert {f"method.{key}" for key in today.settings.keys() - copy.settings} <= GAINED_SETTINGS.get(name, {}).keys()


def test_a_users_code_is_known_by_what_it_means(tmp_path):
    def hashed(source):
        (tmp_path / "mine.py").write_text(source)
        return code.code_hash(str(tmp_path / "mine.py"), 0, "mnist")

    first = hashed("from a import f\ndef g(x):\n    return f(x, 0)\n")
    assert first.startswith("42d5c2813de80442")  # under any Python
    assert hashed('"""Mine."""\nfrom b.c import f\n\ndef g(x):\n  "Why."\n  return f(\nx, 0)  # so\r\n') == first
    assert len({first, *(hashed(f"def g(x):\n    return f(x, {value})\n") for value in (1, 0.0, False, "''"))}) == 5


def test_a_finished_sweep_of_version_1_reports_as_it_did(enter):
    expected, sweep = enter("examples_v1"), opened_sweep()
    assert list(sweep.states.values()) == ["done", "done"]
    assert Report.of(Path("sweep")).grids[0].rows == expected["rows"]
    assert all(details.read(Path("sweep", job.name), kind) for job in sweep.jobs for kind in details.NAMES)
    np.testing.assert_allclose(probabilities("export"), expected["probabilities"], atol=1e-5)


def test_a_run_of_our_own_encoder_and_method_evaluates_predicts_and_continues(enter, capsys):
    expected, workdir = enter("workdir_v1"), Path("run")
    with pytest.raises(UserError, match=r"--config\.data\.root"):
        evaluate(workdir, cache_dir="cache")
    assert evaluate(workdir, root="photos").items() >= json.loads((workdir / "summary.json").read_text()).items()
    np.testing.assert_allclose(probabilities(workdir), expected, atol=1e-5)

    config = Identity.read(workdir).config
    config.data.root, config.data.cache_dir, config.train.steps = "photos", "", 4
    train(config, workdir)
    assert [line["step"] for line in records.read(workdir)] == [2, 4]
    assert toys.arrays(workdir)["training"]["optimizer"]["head"]["1"]["0"]["count"] == 4


def test_a_later_format_is_refused_by_its_number(enter):
    enter("examples_v1")
    for path in (Path("export/export.json"), Path("sweep/sweep.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        restore("export")
    with pytest.raises(UserError, match="format version 99"):
        Report.of(Path("sweep"))
