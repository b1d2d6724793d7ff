"""Holds out one site, trains on the others, and keeps the answers for all of its images."""

import contextlib
import copy
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from scipy.special import softmax

from con2em_jax import files
from con2em_jax.data.splits import Part, Splits
from con2em_jax.evaluation.evaluate import score_parts
from con2em_jax.evaluation.restored import restore_run
from con2em_jax.storage import layout
from con2em_jax.storage.identity import Identity
from con2em_jax.storage.workdir import Workdir
from con2em_jax.text import slug
from con2em_jax.training.run import train_in


class Answers(NamedTuple):
    """For a site's images, in the data set's order, from a model that never saw the site."""

    logits: np.ndarray  # [n, K], with −∞ for a class that no other site has
    labels: np.ndarray  # [n]

    @property
    def given(self) -> np.ndarray:
        return self.logits.argmax(axis=1)

    @property
    def correct(self) -> np.ndarray:
        return self.given == self.labels

    def confidence(self, temperature: float) -> np.ndarray:
        return softmax(self.logits / temperature, axis=1).max(axis=1)


def hold_out(config: ConfigDict, splits: Splits, site: int, workdir: Path) -> Answers:
    """`splits` is that of the final model, in which every site is a source."""
    dataset = splits.dataset
    config, path = copy.deepcopy(config), workdir / layout.FOLDS / slug(dataset.domains[site])
    config.data.test_domains = dataset.domains[site]
    train_in(config, Workdir(path), is_checked=True)  # which also refuses a finished fold of another config or data

    labels = np.array(dataset.labels[site])
    with contextlib.suppress(Exception), np.load(path / layout.ANSWERS) as stored:
        return Answers(stored["logits"], labels)
    identity = Identity.read(path)
    identity.config.train.microbatch = config.train.microbatch
    model = restore_run(identity, path, None, config.method.name, config.model.backbone)
    (score,) = score_parts(model, splits, [Part(site, "in", np.arange(len(labels)), labels)])
    logits = np.full((len(labels), len(splits.classes)), -np.inf, np.float32)
    logits[:, [splits.classes.index(name) for name in model.classes]] = score.logits
    np.savez_compressed(content := io.BytesIO(), logits=logits)
    files.write_atomically(path / layout.ANSWERS, content.getvalue())
    Workdir(path).cut_down("records")
    return Answers(logits, labels)
