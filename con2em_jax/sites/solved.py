"""The default learner: it chooses and solves a linear head on a frozen encoder's features."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.data.images.crops import resize
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.data.settings import cache_folder, reading_of
from con2em_jax.encoders.catalog import encoder_of
from con2em_jax.encoders.class_names import name_embeddings, reads_names, text_tower_stamp
from con2em_jax.features.datasets import features_at
from con2em_jax.features.extraction import Extractor
from con2em_jax.features.linear import Linear
from con2em_jax.features.probe import SOFTWARE
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.predictor import Head, with_encoder
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers
from con2em_jax.sites import shaking
from con2em_jax.sites.examples import Examples
from con2em_jax.sites.held_out import FinalModel, Unseen
from con2em_jax.sites.solver import Encoding, Solver


class SolvedLearner:
    """A `Learner` that chooses among the encoders of these configs, which differ in nothing else."""

    def __init__(self, configs: Sequence[ConfigDict], splits: Splits) -> None:
        self.examples, self._splits = Examples.of(splits), splits
        self._encoders = [FrozenEncoder(config) for config in configs]

    @functools.cached_property
    def solver(self) -> Solver:
        """The solver, for which every picture is encoded on first use."""
        return Solver(self.examples, [encoder.encode(self._splits, self.examples.places) for encoder in self._encoders])

    def folds(self) -> list[np.ndarray]:
        """Returns five folds at most, since each of them holds out the others again."""
        return self.solver.examples.site_folds()  # so the encoding comes before the folds' progress bar

    def hold_out(self, fold: np.ndarray) -> Unseen:
        """Chooses and solves a head without the fold, and answers for it."""
        return self.solver.answer(self.solver.solve(~fold), fold)

    def learn(self) -> FinalModel:
        """Solves a head on all pictures. Since that leaves none over, each is validated by a head without its group."""
        everything, splits = np.ones(len(self.examples), bool), self._splits
        solution = self.solver.solve(everything)
        validation = self.solver.answer(solution, everything)
        validation = validation._replace(logits=self.solver.logits_by_groups(solution.candidate))

        encoder = self._encoders[solution.candidate.encoding]
        reading = reading_of(encoder.config.data, splits.dataset.describe())
        model = Model(splits.classes, 0, encoder.with_head(solution.head), reading=reading)
        summary = {"steps": 0, "selected_step": 0}
        return FinalModel(model, encoder.config, validation, summary, len(self.solver.candidates))


class FrozenEncoder:
    """A config's encoder with its weights, which gives the features of its last layer and of a middle one."""

    def __init__(self, config: ConfigDict) -> None:
        self.config, self._cache = config, cache_folder(config.data.cache_dir)
        self.encoder = encoder = dataclasses.replace(encoder_of(config), is_layered=True)
        self.last_width = encoder.shapes().num_features
        if config.model.weights == "none":
            initialise = jax.jit(encoder.module.init)
            self._variables = jax.device_get(initialise(jax.random.key(config.seed), encoder.blank_image()))
        else:
            self._variables = encoder.pretrained(encoder.locate(config.model.weights))
        self.extractor = Extractor(encoder, self._variables, self._cache, config.train.microbatch)

    def encode(self, splits: Splits, places: Sequence[Place]) -> Encoding:
        """Encodes the pictures at these places, and the class names if the weights have a text tower."""
        names = self._encode_names(splits.classes)  # first, since it may find a mistake
        features = features_at(self.extractor, splits.dataset, places, count_workers(self.config.data.workers))
        if names is not None:
            names = np.pad(names, [(0, 0), (0, features.shape[1] - self.last_width)])

        def shaken(rows: np.ndarray) -> np.ndarray:
            return self._encode_shaken(splits.dataset, [places[row] for row in rows])

        return Encoding(self.config.model.weights, features, self.last_width, names, shaken)

    def with_head(self, head: Linear) -> Network:
        """Returns the network that puts this head on the features."""
        variables = with_encoder({"params": {"head": head._asdict()}}, self._variables)
        return Network(self.encoder, Head(), variables, self._cache, self.config.train.microbatch)

    def _encode_shaken(self, dataset: Dataset, places: Sequence[Place]) -> np.ndarray:
        digests, size = [dataset.digests[site][row] for site, row in places], self.encoder.preprocessing.size

        def load(index: int) -> np.ndarray:
            return shaking.shaken(resize(dataset.image(*places[index]), size), digests[index])

        console.note("Trying shaken views too, since the plain pictures were not shown to be enough.")
        keys = [f"{digest} shaken {shaking.REVISION}" for digest in digests]
        return self.extractor.features(keys, load, count_workers(self.config.data.workers))

    def _encode_names(self, classes: Sequence[str]) -> np.ndarray | None:
        """They are stored beside the pictures' features, since loading a text tower takes seconds."""
        model = self.config.model
        if model.backbone != "auto" or not reads_names(model.weights):
            return None
        reader = [text_tower_stamp(model.weights), SOFTWARE]  # the store's name covers only the image tower
        texts = [json.dumps([reader, model.prompt, name]) for name in classes]
        keys = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
        found = self.extractor.store.read(keys)
        if len(found) < len(keys):
            console.note("Reading the class names.")
            found = dict(zip(keys, name_embeddings(model.weights, classes, model.prompt), strict=True))
            self.extractor.store.write(found)
        return np.stack([found[key] for key in keys])
