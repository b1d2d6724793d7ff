"""The promises of `adapt` and the rule of `--catch`, by simulation."""

import numpy as np
import pytest
from scipy.special import softmax

from con2em_jax import UserError
from con2em_jax.inference.model import Cells, Outputs
from con2em_jax.sites import intervals, vouching
from con2em_jax.sites.adaptation import Unadapted, adaptation
from con2em_jax.sites.asking import draw
from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.catching import Trade, read_catch

MEANS = 1.5 * np.eye(2, 40, dtype=np.float32)


def site_of(features, groups):
    cells = Cells(MEANS, MEANS, np.eye(40, dtype=np.float32), np.float32(1))
    return Unadapted(Outputs(features @ MEANS.T, features, np.zeros(len(features))), MEANS.T, cells, groups)


def calibrated(rng, count):
    logits = rng.normal(0, 3, (count, 2))
    return Answers(logits, (rng.random(count) < softmax(logits, axis=1)[:, 1]).astype(int))


def test_every_picture_has_the_same_chance_and_a_sample_spreads_over_kinds_and_groups():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(30), [1, 2, 6] * 10)
    points = rng.normal(size=(90, 4)) + 20 * (groups[:, None] < 15)
    samples = np.array([draw(points, groups, np.arange(90), 10, seed) for seed in range(400)])
    assert all(len(set(sample)) == 10 for sample in samples)
    chances = np.bincount(samples.ravel()) / 400
    assert np.abs(chances - 1 / 9).max() < 0.06
    assert set((samples < 45).sum(axis=1)) <= {4, 5, 6}
    assert np.mean([len(set(groups[sample])) for sample in samples]) > 9.3


@pytest.mark.parametrize("share", [0.5, 0.85])
def test_the_interval_holds_at_a_shifted_site_and_beats_a_count_on_half(share):
    rng = np.random.default_rng(0)
    labels = (rng.random(400) > share).astype(int)
    site = site_of(np.float32(MEANS[labels] + rng.normal(size=(400, 40)) + 1.2 * np.eye(40)[1]), np.arange(400))
    held = []
    for seed in range(30):
        answered = {row: labels[row] for row in draw(site.points, site.groups, site.groups, 16, seed)}
        found = vouching.accuracy(vouching.cross_validated(site, answered), np.arange(16))
        rest = np.setdiff1d(site.groups, list(answered))
        truth = Answers(site.logits_with(adaptation(site, answered).correction, rest), labels[rest]).correct.mean()
        held.append(found["low"] <= truth <= found["high"])
        assert found["high"] - found["low"] < 1.01 * np.ptp(intervals.wilson(found["value"], 8))
    assert np.mean(held) >= 0.88


def test_a_patient_who_taught_the_model_does_not_vouch_for_it():
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(12), 10)
    labels = patients % 2  # of which the pictures show nothing: each patient has a feature to themselves
    features = np.float32(rng.normal(0, 0.1, (120, 40)) + 5 * np.eye(40)[2 + patients])
    answered = {row: labels[row] for row in range(0, 120, 2)}

    def found(groups):
        return vouching.accuracy(vouching.cross_validated(site_of(features, groups), answered), groups[::2])

    assert found(np.arange(120))["low"] > 0.8
    assert found(patients)["low"] < 0.5 and found(patients)["groups"] == 12


def test_the_stated_number_of_labels_narrows_the_interval_to_the_stated_width():
    def found(count):
        return vouching.accuracy(Answers(np.eye(2)[[0] * count], np.arange(count) % 5 // 4), np.arange(count))

    costs = found(20)["narrower"]
    assert [cost["width"] for cost in costs] == [0.3, 0.2, 0.1]
    for cost in costs:
        reached = found(20 + cost["more_labels"])
        assert 0.8 * cost["width"] < reached["high"] - reached["low"] <= cost["width"]


def test_unchecked_answers_keep_their_error_rate_and_few_labels_promise_nothing():
    rng = np.random.default_rng(0)
    future, broken, promised = calibrated(rng, 20_000), 0, 0
    for _ in range(150):
        if (least := vouching.unchecked(calibrated(rng, 80), np.arange(80), 0.1)["least_confidence"]) is not None:
            promised += 1
            broken += future.correct[future.confidence(1) >= least].mean() < 0.9
    assert promised > 100 and broken <= 15

    def all_right(groups):
        answers = Answers(np.eye(2)[[0] * len(groups)], np.zeros(len(groups), int))
        return vouching.unchecked(answers, groups, 0.1)["least_confidence"]

    assert all_right(np.arange(22)) and not all_right(np.arange(21)) and not all_right(np.arange(60) % 5)


def test_the_rule_keeps_its_recall_and_no_more():
    rng = np.random.default_rng(0)
    future, recalls = Trade.of(calibrated(rng, 20_000), 1, np.arange(20_000)), []
    for _ in range(100):
        trade = Trade.of(calibrated(rng, 300), 1, np.arange(300))
        offset = trade.offset_for(0.95)
        assert trade.at(offset)["least_recall"] >= 0.95
        recalls.append(future.at(offset)["recall"])
    assert np.mean(np.array(recalls) >= 0.95) >= 0.88 and np.mean(recalls) < 0.985
    few = Trade.of(calibrated(rng, 20), 1, np.arange(20))
    found = few.at(few.offset_for(0.95))
    assert found["recall"] == 1 and found["least_recall"] < 0.9


@pytest.mark.parametrize("given", ["dent", "dent:95", "dent:1", "dent:0.9,ok:0.9", {}, {"dent": None}, "dint:0.9"])
def test_a_faulty_rule_is_explained(given):
    assert read_catch(" A:b :0.9", ["a:b"])[:2] == read_catch({"a:b": 0.9}, ["a:b"])[:2] == ("a:b", 0.9)
    with pytest.raises(UserError, match=r"--catch=dent:0\.95|Did you mean 'dent'"):
        read_catch(given, ["dent", "ok"])
