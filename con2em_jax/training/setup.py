"""From a config to the step's static half and its state, fresh or restored."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.data.colour import Recolour, normalise
from con2em_jax.methods import find_method
from con2em_jax.models.encoders import create_encoder
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, fill
from con2em_jax.training.step import ENCODER, Trainer, TrainState


class Setup:
    def __init__(self, config: ConfigDict, num_domains: int, num_classes: int) -> None:
        own = {key: value for key, value in config.method.items() if key != "name"}
        numbers = {key: value for key, value in own.items() if isinstance(value, float)}
        switches = {key: value for key, value in own.items() if key not in numbers}
        settings = {
            "learning_rate": config.train.learning_rate,
            "weight_decay": config.train.weight_decay,
            "dropout": config.model.dropout,
            "method": numbers,
        }
        self._settings = jax.tree.map(lambda value: np.asarray(value, jnp.result_type(float)), settings)
        self._key = np.array([0, config.seed], np.uint32)

        self._config = config
        features, self._encoder_shapes = encoder_shapes(config)
        self.trainer = Trainer(
            method=functools.partial(find_method(config.method.name).build, **switches),
            encoder=create_encoder(config.model.backbone, config.model.dtype),
            augment=Recolour(config.data.colour_jitter, config.data.greyscale, config.data.inputs),
            num_domains=num_domains,
            num_classes=num_classes,
            num_features=features.shape[-1],
            batch_size=config.train.batch_size,
            microbatch=config.train.microbatch,
        )

    def shapes(self) -> TrainState:
        return jax.eval_shape(self.trainer.init, self._encoder_shapes, self._key, self._settings)

    def fresh_state(self, pretrained: dict[str, Any] | None) -> TrainState:
        key = jax.random.fold_in(self._key, ENCODER)
        variables = pretrained or jax.jit(self.trainer.encoder.init)(key, _blank_image(self._config))
        return jax.device_get(jax.jit(self.trainer.init)(variables, self._key, self._settings))

    def restored_state(self, stored: dict[str, Any]) -> TrainState:
        shapes = self.shapes()
        items = fill(to_items(shapes), stored)
        learned = shapes.learned._replace(
            params=items[PREDICTOR]["params"], opt_state=items[TRAINING]["optimizer"], state=items[TRAINING]["method"]
        )
        return TrainState(items[TRAINING]["step"], learned, items[PREDICTOR]["stats"], self._key, self._settings)  # type: ignore[arg-type]


def encoder_shapes(config: ConfigDict) -> tuple[Any, Any]:
    """The shapes of the encoder's features and of its variables."""
    encoder = create_encoder(config.model.backbone, config.model.dtype)
    return jax.eval_shape(encoder.init_with_output, np.zeros(2, np.uint32), _blank_image(config))


def _blank_image(config: ConfigDict) -> np.ndarray:
    pixels = jax.ShapeDtypeStruct((1, config.data.image_size, config.data.image_size, 3), np.uint8)
    return np.zeros(jax.eval_shape(functools.partial(normalise, inputs=config.data.inputs), pixels).shape, np.float32)


def to_items(state: TrainState) -> dict[str, Any]:
    """What a checkpoint holds of the state. The key and the settings follow from the config."""
    training = {"step": state.step, "optimizer": state.learned.opt_state, "method": state.learned.state}
    return {PREDICTOR: state.variables, TRAINING: training}
