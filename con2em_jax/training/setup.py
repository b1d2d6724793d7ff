"""From a config to the step's static half and its state, fresh or restored."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from con2em_jax import user_code
from con2em_jax.data.colour import Recolour, normalise
from con2em_jax.errors import UserError
from con2em_jax.methods import find_method
from con2em_jax.models.encoders import create_encoder
from con2em_jax.models.weights import add_input_channels
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, fill
from con2em_jax.training.step import ENCODER, Trainer, TrainState


class Setup:
    def __init__(self, config: ConfigDict, num_domains: int, num_classes: int) -> None:
        own = {key: value for key, value in config.method.items() if key != "name"}
        numbers = {key: value for key, value in own.items() if isinstance(value, float) or key == "warmup"}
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
        self.method = find_method(config.method.name)
        features, self._encoder_shapes = encoder_shapes(config, self.method.extra_channels)
        self.trainer = Trainer(
            method=functools.partial(self.method.build, **switches),
            encoder=create_encoder(config.model.backbone, config.model.dtype),
            augment=Recolour(config.data.colour_jitter, config.data.greyscale, config.data.inputs),
            num_domains=num_domains,
            num_classes=num_classes,
            num_features=features.shape[-1],
            batch_size=config.train.batch_size,
            microbatch=config.train.microbatch,
            num_channels=_blank_image(config, extra_channels=0).shape[-1],
        )

    def shapes(self) -> TrainState:
        return jax.eval_shape(self.trainer.init, self._encoder_shapes, self._key, self._settings)

    def fresh_state(self, pretrained: dict[str, Any] | None) -> TrainState:
        if pretrained:
            variables = (
                add_input_channels(pretrained, self._encoder_shapes) if self.method.extra_channels else pretrained
            )
        else:
            image = _blank_image(self._config, self.method.extra_channels)
            variables = jax.jit(self.trainer.encoder.init)(jax.random.fold_in(self._key, ENCODER), image)
        return jax.device_get(jax.jit(self.trainer.init)(variables, self._key, self._settings))

    def restored_state(self, stored: dict[str, Any]) -> TrainState:
        shapes = self.shapes()
        items = fill(to_items(shapes), stored)
        learned = shapes.learned._replace(
            params=items[PREDICTOR]["params"], opt_state=items[TRAINING]["optimizer"], state=items[TRAINING]["method"]
        )
        return TrainState(items[TRAINING]["step"], learned, items[PREDICTOR]["stats"], self._key, self._settings)  # type: ignore[arg-type]


def encoder_shapes(config: ConfigDict, extra_channels: int = 0) -> tuple[Any, Any]:
    """The shapes of the encoder's features and of its variables."""
    backbone, image = config.model.backbone, _blank_image(config, extra_channels)
    encoder = create_encoder(backbone, config.model.dtype)
    with user_code.blaming(Path(backbone)):
        features, variables = jax.eval_shape(encoder.init_with_output, np.zeros(2, np.uint32), image)
    if getattr(features, "shape", ())[:-1] != (1,):
        found = jax.tree.map(lambda x: list(x.shape), features)
        raise UserError(f"{backbone} gave {found} for images {list(image.shape)}. Make it return features [n, F].")
    return features, variables


def _blank_image(config: ConfigDict, extra_channels: int) -> np.ndarray:
    pixels = jax.ShapeDtypeStruct((1, config.data.image_size, config.data.image_size, 3), np.uint8)
    *shape, channels = jax.eval_shape(functools.partial(normalise, inputs=config.data.inputs), pixels).shape
    return np.zeros((*shape, channels + extra_channels), np.float32)


def to_items(state: TrainState) -> dict[str, Any]:
    """What a checkpoint holds of the state. The key and the settings follow from the config."""
    training = {"step": state.step, "optimizer": state.learned.opt_state, "method": state.learned.state}
    return {PREDICTOR: state.variables, TRAINING: training}
