"""The variants of Con2EM that `benchmarks/remedies.py` compares are what they claim to be."""

from pathlib import Path

import jax
import numpy as np

from tests import toys
from tests.stepping import take_steps, toy_batches, toy_trainer

FILE = str(Path(__file__).parents[1] / "benchmarks/remedied.py")


def metrics(name, **settings):
    with jax.enable_x64():
        return take_steps(*toy_trainer(name, 6, method=settings), toy_batches(6, steps=1))[1][0][1]


def test_each_remedy_changes_only_its_own_terms():
    plain = metrics("con2em")
    toys.assert_close(metrics(FILE), plain, 1e-12)

    relative, tied = metrics(FILE, relative_bandwidths=True), metrics(FILE, tie_mean=True)
    assert abs(relative["loss_observed"] - plain["loss_observed"]) > 1e-3
    toys.assert_close(relative["loss_resampled"], plain["loss_resampled"], 1e-12)
    np.testing.assert_allclose(tied["mean_to_feature_norm"], 1)
    toys.assert_close(tied["loss_real"], plain["loss_real"], 1e-12)
