"""`fit` with the learner that trains: its runs, their guard, and the model that it makes of them."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from con2em_jax import UserError, adapt, export, fit, fit_images, load_config, restore
from con2em_jax.storage import records
from con2em_jax.training import inputs
from tests import fitting, toys
from tests.damage import damage
from tests.fitting import BACKBONE, NAMING_THE_ENCODER, SMALL, Fitted, con2em, fill, flags

TRAINING = SMALL | {"train.batch_size": 4, "train.steps": 40, "train.eval_every": 20, "train.learning_rate": 0.05}
TRAINING |= {"train.average_start": 10}
GROUPED = TRAINING | {"data.group_pattern": r"(\d+)\."}
WHOLE = "--config=folder_finetune:erm"
PLAIN = {"data.colour_jitter": 0.0, "data.greyscale": 0.0}


def config_of(root, **settings):
    return load_config("folder_frozen:erm", {"data.root": str(root), **GROUPED, **settings})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """At the site "south", two classes have swapped their labels."""
    sites, new_site = fitting.write_sites(home := tmp_path_factory.mktemp("trained"))
    fitting.swap_blue_and_green(sites / "south")
    return Fitted(sites, new_site, home / "fit", con2em("fit", sites, f"--workdir={home / 'fit'}", *flags(GROUPED)))


@pytest.fixture(autouse=True)
def _quickly(fitted, monkeypatch):
    fitting.skip_saving_charts(monkeypatch)


def probabilities(workdir, site, **files):
    return restore(workdir, backbone=BACKBONE, **files).probabilities(sorted(site.glob("*/*")))


def test_a_solved_fit_is_taken_over_neither_by_training_nor_through_a_file_named_like_an_index(tmp_path_factory):
    solved = fitting.solved(tmp_path_factory)
    folder = shutil.copytree(solved.workdir, tmp_path_factory.mktemp("solved") / "fit")
    (folder / "export.json").write_text("[]")
    before = toys.contents(folder)
    with pytest.raises(UserError, match="solved, not trained"):
        fit_images(solved.sites, folder, TRAINING)
    with pytest.raises(UserError, match="left alone"):
        adapt(solved.new_site, solved.workdir, folder, backbone=BACKBONE)
    assert toys.contents(folder) == before and restore(folder, backbone=BACKBONE).classes


def test_each_site_is_scored_by_a_model_that_never_saw_it(fitted, tmp_path_factory):
    summary, (stdout, stderr) = fitted.summary, fitted.printed
    assert summary["held_out_accuracy"]["south"] == pytest.approx(1 / 3)  # only the class that it labels as others do
    assert list(summary["held_out_accuracy"]) == summary["domains"] and not summary["test_accuracy"]
    assert (summary["sites"]["south"]["images"], summary["sites"]["south"]["groups"]) == (42, 14)
    assert summary["sites"]["south"]["majority_baseline"] == pytest.approx(1 / 3)
    assert summary["new_site"]["low"] < 1 / 3 < summary["new_site"]["high"]
    assert stdout.startswith("This model is not fit for a new site") and "south" in summary["failing_sites"]
    assert "Groups span sites, which flatters" in stdout and stderr.count("Warning: Groups span sites") == 1
    runs = [fitted.workdir / "folds" / name for name in summary["domains"]] + [fitted.workdir / "final"]
    assert [records.read(run)[0]["args"]["test_envs"] for run in runs] == [[0], [1], [2], []]

    assert summary.keys() >= fitting.solved(tmp_path_factory).summary.keys()
    rehearsed = summary["rehearsal"]["sites"]["south"]
    assert rehearsed["as_it_is"] == pytest.approx(1 / 3) and rehearsed["labelled"] > 0.5
    page = (fitted.workdir / "report.html").read_text()
    assert "<b>red" not in page and "=&lt;b&gt;red" in page
    assert page.count("data:image/svg") == 2 and re.search('title="south/(blue/green|green/blue)', page)


def test_the_model_is_the_final_runs_with_the_temperature_of_the_folds(fitted, tmp_path):
    temperature = fitted.summary["calibration"]["temperature"]
    calibrated, raw = (probabilities(folder, fitted.new_site) for folder in (fitted.workdir, fitted.workdir / "final"))
    assert temperature > 1.5
    np.testing.assert_allclose(softmax(np.log(raw) / temperature, axis=1), calibrated, atol=1e-5)
    exported = restore(export(fitted.workdir, tmp_path / "export", backbone=BACKBONE))
    np.testing.assert_allclose(exported.probabilities(sorted(fitted.new_site.glob("*/*"))), calibrated, atol=1e-6)


def test_a_fit_goes_on_to_the_same_result_and_later_folds_compile_and_read_nothing(
    fitted, tmp_path, monkeypatch, caplog
):
    shutil.copytree(fitted.workdir / "folds/east", tmp_path / "folds/east")
    before, reads, read = toys.contents(tmp_path / "folds/east"), [], inputs.dataset_features
    monkeypatch.setattr(inputs, "dataset_features", lambda *arguments: reads.append(1) or read(*arguments))
    with jax.log_compiles():
        assert fit(config_of(fitted.sites), tmp_path) == fitted.summary
    assert toys.contents(tmp_path / "folds/east") == before
    assert len(reads) == 1 and not toys.pmap_compilations(caplog)


def test_a_finished_fit_trains_nothing_and_refuses_other_settings_or_data(fitted, tmp_path, capsys):
    workdir, sites = (
        shutil.copytree(fitted.workdir, tmp_path / "fit"),
        shutil.copytree(fitted.sites, tmp_path / "sites"),
    )
    assert fit(config_of(fitted.sites), workdir) == fitted.summary and "Step 40" not in capsys.readouterr().err
    before = toys.contents(workdir)
    assert before | {Path("report.html"): ""} == toys.contents(fitted.workdir) | {Path("report.html"): ""}
    for settings, message in [({"seed": 1}, "(?s)different run.*seed"), ({"train.steps": 60}, "a new --workdir")]:
        with pytest.raises(UserError, match=message):
            fit(config_of(fitted.sites, **settings), workdir)
    with pytest.raises(UserError, match=r"(?s)different run.*batch_size"):  # a solved head doesn't take its place
        fit_images(fitted.sites, workdir, SMALL)
    with pytest.raises(UserError, match="Go on with that --config"):
        fit_images(fitted.sites, workdir, SMALL, finetune=True)
    assert toys.contents(workdir) == before

    (sites / "east/green/blue0.png").rename(sites / "east/blue/blue0.png")
    with pytest.raises(UserError, match="a model for other images"):
        fit(config_of(sites), workdir)
    shutil.copytree(workdir / "folds/south", tmp_path / "begun/folds/south")
    with pytest.raises(UserError, match=r"(?s)different run.*other names, labels or content"):
        fit(config_of(sites), tmp_path / "begun")
    assert [path.name for path in (tmp_path / "begun/folds").iterdir()] == ["south"]


def test_near_duplicates_in_two_sites_are_not_scored_and_a_site_of_copies_gets_no_fold(fitted, tmp_path):
    root = shutil.copytree(fitted.sites, tmp_path / "sites")
    shutil.rmtree(root / "south")
    shutil.copytree(root / "north/blue", root / "backup/blue")
    smooth = Image.fromarray(np.random.default_rng(1).integers(0, 255, (6, 6, 3), np.uint8)).resize((96, 96))
    smooth.save(root / "east/green/same.png")
    smooth.save(root / "north/green/same.jpg", quality=90)
    summary = fit(config_of(root, **{"data.group_pattern": "", "train.steps": 2}), tmp_path / "fit")
    assert summary["copies"] == {"backup": 14, "east": 1, "north": 15}
    assert {name: site["images"] for name, site in summary["sites"].items()} == {"east": 42, "north": 28}
    assert sorted(path.name for path in (tmp_path / "fit/folds").iterdir()) == ["east", "north"]


def test_finetuning_learns_and_its_limit_comes_from_the_held_out_sites(fitted, tmp_path):
    root = shutil.copytree(fitted.sites, tmp_path / "sites", ignore=shutil.ignore_patterns("south"))
    workdir, paths = tmp_path / "fit", sorted(fitted.new_site.glob("*/*"))
    printed = con2em("fit", root, f"--workdir={workdir}", WHOLE, "--json", *flags(TRAINING | PLAIN))
    first, last = records.read(workdir / "final")
    assert json.loads(printed.stdout)["held_out_accuracy"]["north"] == 1 and last["loss"] < first["loss"] / 2
    model = restore(workdir, backbone=BACKBONE)
    assert np.abs(model.network.variables["params"]["encoder"]["Dense_0"]["bias"]).max() > 0.05  # it began at 0

    held_out = []
    for site in ("east", "north"):
        with np.load(workdir / "folds" / site / "answers.npz") as fold:
            whitened = (fold["features"][:, None] - fold["means"]) @ fold["whitening"]
            held_out.append(np.quantile(np.linalg.norm(whitened, axis=2).min(axis=1), 0.95))
    assert model.cells.limit == pytest.approx(np.quantile(held_out, 0.9), rel=1e-3)
    assert np.mean(model.unknown(paths) > 1) < 0.2 and model.unknown([Image.new("RGB", (9, 9), "white")]) > 1
    adapt(fitted.new_site, workdir, tmp_path / "adapted", backbone=BACKBONE)
    np.testing.assert_array_equal(probabilities(tmp_path / "adapted", fitted.new_site), model.probabilities(paths))

    # An earlier release kept only a fold's logits, and the encoder that gave its features is gone.
    np.savez(workdir / "folds/east/answers.npz", logits=np.zeros((42, 3)))
    again = con2em("fit", root, f"--workdir={workdir}", WHOLE, "--json", *flags(TRAINING | PLAIN))
    assert again.stdout == printed.stdout and again.stderr.count("Step 40: ") == 1
    assert (workdir / "folds/east.unused-1/answers.npz").exists()


def test_a_method_with_its_own_predictor_on_one_site_adapts_and_tells_a_foreign_picture(fitted, tmp_path):
    method = shutil.copy(toys.REPOSITORY / "con2em_jax/methods/mtl.py", tmp_path / "mine.py")
    workdir, out, oslo = tmp_path / "fit", tmp_path / "out", shutil.copytree(fitted.new_site, tmp_path / "oslo")
    summary = fit_images(fitted.sites / "north", workdir, TRAINING, config=f"folder_frozen:{method}")
    assert (summary["held_out_accuracy"], summary["new_site"], summary["val_accuracy"]) == ({}, None, 1)
    model = restore(workdir, backbone=BACKBONE, method=method)
    assert model.affine_head() is None and model.unknown([Image.new("RGB", (9, 9), "white")]) > 1

    fitting.swap_blue_and_green(oslo)
    command = [
        "adapt",
        oslo,
        f"--workdir={workdir}",
        f"--out={out}",
        NAMING_THE_ENCODER,
        f"--config.method.name={method}",
    ]
    con2em(*command)
    before = probabilities(workdir, oslo, method=method)
    np.testing.assert_array_equal(probabilities(out, oslo, method=method), before)
    fill(out / "to_label.csv")
    con2em(*command, f"--labels={out / 'to_label.csv'}")
    after, rows, labels = probabilities(out, oslo, method=method), np.arange(42), np.repeat([0, 1, 2], 14)
    assert after[rows, labels].mean() > before[rows, labels].mean() + 0.1


@pytest.mark.parametrize(
    ("damaged", "retrained"),
    [
        ({"folds/east/answers.npz": "flipped", "folds/north/config.json": "cut", "final/config.json": "flipped"}, 2),
        ({"folds/east/results.jsonl": "cut", "final/answers.npz": "empty", "variables.safetensors": "flipped"}, 1),
        ({"model.json": "cut", "summary.json": "missing", "report.html": "missing", "final/summary.json": "cut"}, 0),
    ],
)
def test_the_same_fit_mends_damage_and_trains_only_the_folds_that_it_must(damaged, retrained, fitted, tmp_path, capsys):
    workdir = shutil.copytree(fitted.workdir, tmp_path / "fit")
    for name, way in damaged.items():
        damage(workdir / name, way)
    of_runs = {name: (workdir / name).read_bytes() for name in damaged if "/" in name and name != "final/answers.npz"}
    assert fit(config_of(fitted.sites), workdir) == fitted.summary
    said, contents = capsys.readouterr().err, toys.contents(workdir)
    assert said.count("Step 20: ") == retrained
    assert all(name in said and content in contents.values() for name, content in of_runs.items())  # named, and kept
    for path in fitted.workdir.glob("[!.]*.*"):
        assert contents[Path(path.name)] == path.read_bytes() or path.name == "report.html"
    assert toys.untimed_records(workdir / "folds/east") == toys.untimed_records(fitted.workdir / "folds/east")
