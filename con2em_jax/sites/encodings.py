"""From a data set and a frozen encoder to the table that heads are solved on."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.data.pipeline.dataset import Place
from con2em_jax.data.pipeline.splits import Splits, places_of
from con2em_jax.data.settings import cache_folder
from con2em_jax.encoders.catalog import encoder_of
from con2em_jax.encoders.description import Encoder
from con2em_jax.encoders.names import name_embeddings, reads_names, text_tower_stamp
from con2em_jax.features.datasets import features_at
from con2em_jax.features.extraction import Extractor
from con2em_jax.features.probe import SOFTWARE
from con2em_jax.features.store import FeatureStore
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers
from con2em_jax.sites.table import Encoding, Table


class Frozen(NamedTuple):
    """A config's encoder, with its weights."""

    config: ConfigDict
    encoder: Encoder
    variables: dict[str, Any]

    @classmethod
    def of(cls, config: ConfigDict) -> "Frozen":
        encoder = dataclasses.replace(encoder_of(config), is_layered=True)
        if config.model.weights != "none":
            return cls(config, encoder, encoder.pretrained(encoder.locate(config.model.weights)))
        encoder.shapes()  # which explains a faulty module
        variables = jax.jit(encoder.module.init)(jax.random.key(config.seed), encoder.blank_image())
        return cls(config, encoder, jax.device_get(variables))

    def encode(self, splits: Splits, places: Sequence[Place]) -> Encoding:
        config = self.config
        extractor = Extractor(
            self.encoder, self.variables, cache_folder(config.data.cache_dir), config.train.microbatch
        )
        names = self._names(splits.classes, extractor.store)  # first, since it may find a mistake
        features = features_at(extractor, splits.dataset, places, count_workers(config.data.workers))
        last_width = self.encoder.shapes().num_features
        if names is not None:
            names = np.pad(names, [(0, 0), (0, features.shape[1] - last_width)])
        return Encoding(config.model.weights, jax.device_put(features), last_width, names)

    def _names(self, classes: Sequence[str], store: FeatureStore) -> np.ndarray | None:
        """They are stored beside the pictures' features, since loading a text tower takes seconds."""
        model = self.config.model
        if model.backbone != "auto" or not reads_names(model.weights):
            return None
        reader = [text_tower_stamp(model.weights), SOFTWARE]  # the store's own key covers only the image tower
        texts = [json.dumps([reader, model.prompt, name]) for name in classes]
        keys = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
        if len(found := store.read(keys)) < len(keys):
            console.note("Reading the class names.")
            found = dict(zip(keys, name_embeddings(model.weights, classes, model.prompt), strict=True))
            store.write(found)
        return np.stack([found[key] for key in keys])


def used_rows(splits: Splits) -> list[np.ndarray]:
    """Each site's. A given split's test pictures stay unused."""
    used = places_of(splits.train + splits.validation).union(splits.unscored)
    sizes = enumerate(splits.dataset.sizes.values())
    return [np.array([row for row in range(size) if (site, row) in used]) for site, size in sizes]


def table_of(splits: Splits, encoders: Sequence[Frozen]) -> Table:
    dataset, places = splits.dataset, [(site, row) for site, rows in enumerate(used_rows(splits)) for row in rows]
    label_of = {name: label for label, name in enumerate(splits.classes)}
    relabel = [label_of.get(name) for name in dataset.classes]
    groups: dict[Any, int] = {}
    return Table(
        [encoder.encode(splits, places) for encoder in encoders],
        labels=np.array([relabel[dataset.labels[site][row]] for site, row in places]),
        sites=np.array([site for site, _ in places]),
        groups=np.array(
            [groups.setdefault(dataset.groups[site][row] or (site, row), len(groups)) for site, row in places]
        ),
        num_classes=len(splits.classes),
    )
