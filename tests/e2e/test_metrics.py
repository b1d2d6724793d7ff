"""Uneven classes, and scoring a new site."""

import json
import shutil

import numpy as np
import pytest
import sklearn.metrics

from con2em_jax import UserError, evaluate, load_config, restore, train
from con2em_jax.config.defaults import SETTINGS
from con2em_jax.data.images.crops import Cropper
from con2em_jax.data.pipeline.splits import split
from con2em_jax.evaluation import scores
from con2em_jax.evaluation.scores import Score, Scorer, score
from con2em_jax.evaluation.summary import describe, figures, format_summary, summarise
from con2em_jax.storage import records
from con2em_jax.storage.checkpoints import Checkpoints
from con2em_jax.storage.metrics import CALIBRATION, FIGURES
from con2em_jax.training.configure import validate
from tests import toys
from tests.written_runs import rows, write_run


@pytest.mark.filterwarnings("ignore::UserWarning")  # of classes that are absent or never predicted
def test_the_metrics_are_scikit_learns():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        labels, logits = rng.choice(6, 25, p=rng.dirichlet(np.ones(6))), rng.normal(size=(25, 5)) + rng.normal(size=5)
        found, guesses = describe(score(logits, labels, 6), "test", range(6)), logits.argmax(axis=1)
        assert found["balanced_accuracy"] == pytest.approx(sklearn.metrics.balanced_accuracy_score(labels, guesses))
        assert found["macro_f1"] == pytest.approx(sklearn.metrics.f1_score(labels, guesses, average="macro"))
        present = sklearn.metrics.f1_score(labels, guesses, average="macro", labels=np.unique(labels))
        assert found["present_macro_f1"] == pytest.approx(present)
        assert found["majority_baseline"] == max(np.mean(labels == label) for label in range(6))
        precision, recall, _, images = sklearn.metrics.precision_recall_fscore_support(
            labels, guesses, average=None, zero_division=np.nan
        )
        ours = [[entry[key] for entry in found["by_class"].values()] for key in ("precision", "recall", "images")]
        np.testing.assert_allclose(np.array(ours, float), [precision, recall, images])


@pytest.mark.parametrize("seed", range(5))
def test_the_worst_domain_cell_and_group_are_those_of_single_answers(seed, photos):
    splits, rng = split(toys.prepared(photos), [1, 2], 0, r"[0-4]", holdout=0.5), np.random.default_rng(seed)
    parts, scores, answers = splits.validation + splits.test, [], []
    for part in parts:
        logits = 1.5 * np.eye(3)[part.labels] + rng.normal(size=(len(part.rows), 3))
        groups = [splits.dataset.groups[part.domain][row] for row in part.rows]
        scores.append(score(logits, part.labels, 3, groups=groups))
        answers.append((logits.argmax(axis=1) == part.labels, {"cell": part.labels + 1, "group": np.array(groups)}))
    found = summarise(splits, 1, 1, figures(splits, parts, scores))
    for side, of_side in (("val", answers[:1]), ("test", answers[1:])):
        assert found[f"{side}_worst_domain_accuracy"] == min(right.mean() for right, _ in of_side)
        for unit in ("cell", "group"):
            each = [right[of[unit] == name].mean() for right, of in of_side for name in set(of[unit]) if name]
            assert found[f"{side}_worst_{unit}_accuracy"] == min(each)
    assert SETTINGS["train.select_by"].choices == tuple(name for name in FIGURES if name not in CALIBRATION)


def test_a_summary_leaves_out_the_figures_that_an_older_record_lacks(finished, photos):
    splits, record = split(toys.prepared(photos), [2], 0), records.read(finished)[0]
    older = {key: value for key, value in record.items() if "_worst_" not in key and "_present_" not in key}
    now, then = (summarise(splits, 12, 4, line) for line in (record, older))
    assert then.items() < now.items()
    assert "test_worst_cell_accuracy" in now.keys() - then.keys()
    assert format_summary(then) == format_summary(now)


def test_selection_by_the_worst_group_needs_groups(photos, tmp_path):
    with pytest.raises(UserError, match="no validation image has a group"):
        train(toys.config(photos, {"train.select_by": "worst_group_accuracy"}), tmp_path)


def test_a_report_takes_each_repeats_worst_target_before_the_mean(tmp_path):
    for (trial, target), accuracy in {(0, 0): 0.9, (0, 1): 0.6, (1, 0): 0.4, (1, 1): 0.8, (2, 0): 0.1}.items():
        run = write_run(tmp_path, trial=trial, targets=(target,), test=(accuracy,))
        records.write(run, [line | {f"env{target}_in_worst_cell_acc": accuracy / 2} for line in records.read(run)])
    assert rows(tmp_path, index=1) == {"ERM": ["50.0 ± 7.1", "25.0 ± 3.5"]}  # the last trial lacks a target


def test_class_balanced_sampling_evens_out_each_domain(root):
    shutil.rmtree(root / "north/green")
    for index in range(60):
        shutil.copy(root / "east/red/red0.png", root / f"east/red/copy{index}.png")
    splits = split(toys.prepared(root), [2], trial=0)

    def shares(balanced):
        batch = toys.training_batch(splits, Cropper(4, 1, False), 0, 0, 400, balanced=balanced)
        np.testing.assert_array_equal(2 - batch[0].mean(axis=(3, 4)).argmax(axis=-1), batch[1])
        return [np.bincount(labels) / 400 for labels in batch[1][0]]

    np.testing.assert_allclose(shares(True), [[1 / 3, 1 / 3, 1 / 3], [0.5, 0, 0.5]], atol=0.07)
    assert shares(False)[0][2] > 0.7


@pytest.mark.parametrize(("metric", "step"), [("accuracy", 4), ("balanced_accuracy", 8), ("macro_f1", 12)])
def test_the_chosen_metric_selects_the_step(metric, step, photos, tmp_path, monkeypatch):
    confusions = iter([[[90, 0], [7, 3]], [[60, 30], [0, 10]], [[85, 5], [3, 7]]])
    monkeypatch.setattr(Scorer, "__call__", lambda self, _, parts, poll: [Score(np.array(next(confusions)), 1)] * 4)
    config = toys.config(photos, toys.PLAIN | {"train.select_by": metric}, "erm")
    assert train(config, tmp_path)["selected_step"] == step
    assert Checkpoints(tmp_path).steps() == sorted({step, 12})


def test_a_new_site_is_scored_with_classes_matched_by_name(finished, photos, tmp_path, capsys):
    site = toys.write_sites(tmp_path, sites=("unused", "unused too", "unused three", "west"), per_class=8) / "west"
    shutil.rmtree(site / "blue")
    (site / "red").rename(site / "RED")
    (site / "amber").mkdir()
    (site / "green/green0.png").rename(site / "amber/0.png")
    shutil.copy(photos / "east/green/green0.png", site / "green/old.png")
    (site / "green/bad.png").touch()

    found, model = evaluate(finished, data=site), restore(finished)
    files = [file for file in site.glob("*/*") if file.name not in ("bad.png", "old.png")]
    guesses = [model.classes[index] for index in model.probabilities(files).argmax(axis=1)]
    right = [guess == file.parent.name.lower() for guess, file in zip(guesses, files, strict=True)]
    assert (found["test_accuracy"], found["test_images"]) == ({"west": np.mean(right)}, {"west": 16})
    assert 0.5 < np.mean(right) < 1
    assert found["by_domain"]["west"]["by_class"]["amber"].items() >= {"images": 1, "recall": 0}.items()
    assert found["val_accuracy"] == json.loads((finished / "summary.json").read_text())["val_accuracy"]
    said = capsys.readouterr().err
    assert all(
        words in said for words in ("bad.png: empty", "shot or group (1):\n  west/green/old.png", "(1):\n  amber")
    )

    shutil.copytree(site, tmp_path / "sites/west")
    shutil.copytree(site, tmp_path / "wrapped/west/images")
    shutil.copytree(photos / "south", tmp_path / "sites/south")
    (tmp_path / "west.csv").write_text("\n".join(["path,label", *(f"{file},{file.parent.name}" for file in files)]))
    for data in ("sites", "wrapped/west", "west.csv"):
        assert evaluate(finished, data=tmp_path / data)["by_domain"]["west"] == found["by_domain"]["west"]

    (tmp_path / "west.csv").write_text(f"path,label\n{files[0]},cat")
    for data in ("west.csv", "west/amber"):
        with pytest.raises(UserError, match="blue, green, red"):
            evaluate(finished, data=tmp_path / data)


def test_calibration_error_and_log_loss_follow_their_definitions():
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.45, 0.55]])
    found = scores.score(np.log(probabilities), np.array([0, 1, 1, 1]), 2)
    assert found.calibration_error == pytest.approx((2 * abs(0.5 - 0.9) + 0.3 + 0.45) / 4)
    assert found.loss == pytest.approx(-np.log([0.9, 0.1, 0.7, 0.55]).mean())


def test_train_domains_make_all_others_targets(photos):
    config = load_config("folder", {"data.root": str(photos), "data.train_domains": "north"})
    assert validate(config).data.test_domains == "east,south"
    assert (
        validate(load_config("pacs", {"data.train_domains": "photo"})).data.test_domains
        == "art_painting,cartoon,sketch"
    )
    with pytest.raises(UserError, match=r"Leave data\.test_domains out"):
        load_config("pacs", {"data.train_domains": "photo", "data.test_domains": "sketch"})
