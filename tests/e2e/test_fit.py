"""The default `fit`: its verdict, its folder, and which learner and encoder its arguments ask for."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from con2em_jax import UserError, evaluate, fit_images, restore
from con2em_jax.sites import recipes, solver
from con2em_jax.storage.identity import Identity
from tests import fitting, random_weights, toys
from tests.contract.test_families import MODELS
from tests.fitting import BACKBONE, HOSTILE, SMALL, con2em, rows_of


@pytest.fixture
def quickly(fitted, monkeypatch):
    """Spares a fit its charts, and the compilation of the heads that its test is not about."""
    fitting.skip_saving_charts(monkeypatch)
    monkeypatch.setattr(solver, "HEADS", dict([next(iter(solver.HEADS.items()))]))


def test_a_fit_opens_with_its_verdict_and_lists_the_wrong_label(fitted):
    workdir, printed = fitted.workdir, fitted.printed
    summary, page = fitted.summary, (workdir / "report.html").read_text()
    assert printed.stdout.startswith(summary["verdict"]) and summary["fitness"] == "fit"
    assert "It beats that at every site" in summary["verdict"] and "\nAlso: check 1 label" in summary["verdict"]
    assert summary["held_out_balanced_accuracy"] == pytest.approx({"east": (2 + 14 / 15) / 3, "north": 1, "south": 1})
    assert list(summary["rehearsal"]["sites"]) == list(summary["held_out_choice"]) == ["east", "north", "south"]

    (suspect,) = rows_of((workdir / "wrong_labels.csv").read_text())
    assert (suspect["path"], suspect["label"], suspect["suggested"]) == ("east/green/blue0.png", "green", "blue")
    assert page.index("This model is fit") < page.index("<table") and 'title="east/green/blue0.png"' in page
    assert "<b>red" not in page and "=&lt;b&gt;red" in page
    assert evaluate(workdir)["by_domain"]["north"]["accuracy"] == 1


def test_the_summary_has_the_keys_that_the_manual_lists(fitted):
    table = (toys.REPOSITORY / "docs/fit.md").read_text(encoding="utf-8").split("| key of `summary.json`")[1]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    assert len(listed) > 15 and fitted.summary.keys() >= set(listed)


def test_a_second_fit_encodes_nothing_and_names_the_site_that_fails(fitted, tmp_path, encoded):
    root = shutil.copytree(fitted.sites, tmp_path / "sites")
    workdir = shutil.copytree(fitted.workdir, tmp_path / "fit")
    assert fit_images(root, workdir, SMALL) == fitted.summary and not encoded
    fitting.swap_blue_and_green(root / "south")
    summary = fit_images(root, workdir, SMALL)
    assert summary["fitness"] == "unfit" and "south" in summary["failing_sites"]
    assert encoded[0] == 126 and set(encoded[1:]) == {16}  # only shaken views, and the covered tiles of mistakes
    assert "south (33% against 33%)" in summary["verdict"]
    assert "too wide to mean anything" in (workdir / "report.html").read_text()

    with pytest.raises(UserError, match="a model for other images"):
        fit_images(fitted.new_site, workdir, SMALL)
    with pytest.raises(UserError, match="holds other files"):
        fit_images(root, root, SMALL)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.usefixtures("quickly")
def test_classes_that_one_site_alone_has_count_as_mistakes_but_not_as_wrong_labels(fitted, tmp_path):
    root = shutil.copytree(fitted.sites, tmp_path / "sites", ignore=shutil.ignore_patterns("east"))
    for name in ("green", HOSTILE):
        shutil.rmtree(root / "north" / name)
    summary = fit_images(root, tmp_path / "fit", SMALL)
    assert summary["held_out_accuracy"] == pytest.approx({"north": 1, "south": 1 / 3})
    assert summary["failing_classes"] == [HOSTILE, "green"] and not summary["probably_wrong_labels"]
    assert summary["cautions"][0].startswith("Only one site has")


def smooth(seed):
    """A picture with enough structure to have lookalikes."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (6, 6, 3), np.uint8)).resize((48, 48))


@pytest.mark.usefixtures("quickly")
def test_copies_across_sites_count_in_no_score(fitted, tmp_path):
    root = shutil.copytree(fitted.sites, tmp_path / "sites")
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
        shutil.copytree(fitted.sites / "north", tmp_path / "twins" / name)
    twins = fit_images(tmp_path / "twins", tmp_path / "of twins", SMALL)
    assert (twins["fitness"], twins["new_site"]) == ("unknown", None) and "copies of one" in twins["verdict"]


@pytest.mark.usefixtures("quickly")
def test_a_fixed_cameras_shots_are_scored_and_a_copy_among_them_is_not(tmp_path):
    rng, view = np.random.default_rng(0), np.asarray(smooth(2)) * 0.7 + 30
    for site, (name, tint), index in itertools.product("abc", {"dent": (20, 0, 0), "ok": (0, 0, 20)}.items(), range(8)):
        (folder := tmp_path / "sites" / site / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(view + tint + rng.uniform(-12, 12, view.shape))).save(folder / f"{index}.png")
    Image.open(tmp_path / "sites/a/ok/0.png").point(lambda level: level - level % 2 * (level < 99)).save(
        folder / "8.png"
    )
    summary = fit_images(tmp_path / "sites", tmp_path / "fit", SMALL)
    assert summary["copies"] == {"a": 1, "c": 1}
    assert [site["images"] for site in summary["sites"].values()] == [15, 16, 16]


@pytest.mark.parametrize("form", ["class folders", "manifest"])
@pytest.mark.usefixtures("quickly")
def test_one_site_gives_a_model_and_says_that_it_cannot_judge_it(form, fitted, tmp_path):
    root = fitted.new_site
    if form == "manifest":
        rows = "".join(f"{path},{path.parent.name}\n" for path in root.glob("*/*"))
        (root := tmp_path / "list.csv").write_text("path,label\n" + rows)
    summary = fit_images(root, tmp_path / "fit", SMALL)
    assert (summary["fitness"], summary["new_site"], summary["val_accuracy"]) == ("unknown", None, 1)
    assert "add a second site" in summary["verdict"]
    assert "no estimate for a new site" in (tmp_path / "fit/report.html").read_text()


@pytest.mark.usefixtures("quickly")
def test_only_new_pictures_are_encoded_whatever_their_labels_and_whichever_command_asks(fitted, tmp_path, encoded):
    root, settings = shutil.copytree(fitted.sites, tmp_path / "sites"), SMALL | {"data.cache_dir": tmp_path / "cache"}
    fit_images(root, tmp_path / "fit", settings)
    assert encoded == [126, 16]  # the pictures, and the covered tiles of the one mistake

    (root / "east/green/blue0.png").rename(root / "east/blue/blue0.png")
    more = sorted(fitted.new_site.glob("*/*"))
    for path in more[:20]:
        shutil.copy(path, root / "south" / path.parent.name / path.name)
    fit_images(root, tmp_path / "fit", settings)
    restore(tmp_path / "fit", backbone=BACKBONE).probabilities(more[:25])
    assert encoded == [126, 16, 20, 5]
    evaluate(tmp_path / "fit", data=fitted.new_site, backbone=BACKBONE)
    assert encoded == [126, 16, 20, 5, 17]


@pytest.mark.usefixtures("quickly")
def test_no_setting_changes_the_encoder(fitted, tmp_path, monkeypatch, capsys):
    default, quick = (str(random_weights.write_model(tmp_path / name, MODELS["vit"])) for name in ("default", "quick"))
    monkeypatch.setattr(recipes, "DEFAULT_ENCODER", default)
    monkeypatch.setattr(recipes, "QUICK_ENCODER", quick)

    def asked(settings, encoders=()):
        (config,), trains, _ = recipes.choose(fitted.sites, tmp_path / "fit", settings, encoders, "")
        assert config.model.frozen
        return config.model.weights, trains

    assert asked({"model.prompt": "a {}"}) == (default, False) and not capsys.readouterr().err
    assert asked({"train.steps": 5}) == (default, True)
    assert f"since train.steps is a trainer's setting. The encoder's weights are {default}." in capsys.readouterr().err
    assert asked({"train.steps": 5, "model.weights": quick}) == asked({"train.steps": 5}, [quick]) == (quick, True)
    assert asked({"model.backbone": "dinov2_small"}) == (default, False)
    with pytest.raises(UserError, match="Only a solved head can choose among --encoders"):
        asked({"train.steps": 5}, [default, quick])
    with pytest.raises(UserError, match="--encoders names the weights"):
        asked({"model.weights": quick}, [default])
    with pytest.raises(UserError, match=r"Did you mean 'model\.prompt'"):
        asked({"model.promt": "a {}"})

    size = f"--config.data.image_size={MODELS['vit']['size']}"
    summary = json.loads(con2em("fit", fitted.new_site, f"--workdir={tmp_path}/fit", "--quick", "--json", size).stdout)
    assert (summary["choice"]["encoder"], summary["steps"]) == (quick, 0)

    # Training that has begun keeps its encoder, whatever the default has become.
    fitting.unpack("workdir_v1", tmp_path / "stored")
    begun = Identity.read(shutil.copytree(tmp_path / "stored/run", tmp_path / "begun/final")).config.model
    (config,), trains, _ = recipes.choose(fitted.sites, tmp_path / "begun", {}, (), "")
    assert (config.model.backbone, config.model.weights, trains) == (begun.backbone, begun.weights, True)
