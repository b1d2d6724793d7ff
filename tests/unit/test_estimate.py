"""The statistics of `fit`, by simulation."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from con2em_jax.sites import calibration, intervals
from con2em_jax.sites.calibration import Answers

POPULATIONS = {
    "alike": lambda rng, size: np.full(size, 0.85),
    "spread": lambda rng, size: expit(rng.normal(1.5, 0.8, size)),
    "near the ceiling": lambda rng, size: rng.beta(12, 0.8, size),
    "wide": lambda rng, size: rng.beta(3, 2, size),
}


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize(("sites", "images"), [(2, 500), (3, 30), (4, 500), (10, 100)])
def test_the_range_covers_a_new_site_nine_times_in_ten(population, sites, images):
    rng = np.random.default_rng(0)
    measured = rng.binomial(images, POPULATIONS[population](rng, (1500, sites + 1))) / images
    ranges = np.array([intervals.new_site_range(row[1:], [images] * sites) for row in measured])
    coverage = np.mean((ranges[:, 0] <= measured[:, 0]) & (measured[:, 0] <= ranges[:, 1]))
    assert coverage >= intervals.LEVEL - 0.03  # four standard errors
    if images == 500 and sites == 4 and population != "alike":  # the floor on the spread is idle, so no slack is due
        assert coverage <= intervals.LEVEL + 0.03


def test_a_sites_interval_counts_groups_where_counting_images_would_fail():
    rng, sizes = np.random.default_rng(0), np.repeat([2, 10, 40], 10)
    accuracies = (rng.random((1500, len(sizes))) < 0.8) @ sizes / sizes.sum()  # a group is all right or all wrong

    def coverage(size):
        low, high = np.transpose([intervals.wilson(accuracy, size) for accuracy in accuracies])
        return np.mean((low <= 0.8) & (high >= 0.8))

    assert coverage(intervals.effective_size(np.repeat(np.arange(30), sizes))) == pytest.approx(
        intervals.LEVEL, abs=0.04
    )
    assert coverage(sizes.sum()) < 0.4
    assert intervals.effective_size(np.arange(7)) == 7


def overconfident(temperature, images, seed):
    rng = np.random.default_rng(seed)
    true = rng.normal(0, 2, (images, 4))
    return Answers(true * temperature, (true + rng.gumbel(size=true.shape)).argmax(axis=1))


def test_calibration_finds_the_temperature_and_is_judged_on_other_sites():
    sites = [overconfident(3, 3000, seed) for seed in range(3)]
    assert calibration.fit_temperature(sites) == pytest.approx(3, rel=0.05)
    fair = calibration.Pooled.of(sites, [calibration.fit_temperature(sites[:i] + sites[i + 1 :]) for i in range(3)])
    assert fair.error() < 0.02 < 0.15 < calibration.Pooled.of(sites, [1] * 3).error()
    share, accuracy = fair.answered(0.9)
    assert 0 < share < 0.5 and accuracy > 0.9


def test_a_few_right_answers_do_not_call_for_certainty_and_an_unknown_class_is_left_out():
    logits = np.array([[2.0, 0, -np.inf]] * 9, np.float32)
    temperature = calibration.fit_temperature([Answers(logits, np.array([0] * 8 + [2]))])
    assert softmax(logits[0] / temperature)[0] == pytest.approx(0.9, abs=1e-3)  # Laplace's (8 + 1)/(8 + 2)
