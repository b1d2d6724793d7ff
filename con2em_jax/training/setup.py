"""From a config to the step's static half and its state, fresh or restored."""

import dataclasses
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
from con2em_jax.evaluation.predictor import encoder_variables, with_encoder
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import Learned
from con2em_jax.models.encoders import Given, create_encoder
from con2em_jax.models.weights import add_input_channels
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, fill
from con2em_jax.training.step import ENCODER, Trainer, TrainState


class Setup:
    """With `model.frozen`, the step knows only features. The encoder's variables wait here for the checkpoints."""

    def __init__(self, config: ConfigDict, num_domains: int, num_classes: int) -> None:
        self.method = find_method(config.method.name)
        build, numbers = self.method.bind({key: value for key, value in config.method.items() if key != "name"})
        settings = {
            "learning_rate": config.train.learning_rate,
            "weight_decay": config.train.weight_decay,
            "dropout": config.model.dropout,
            "method": numbers,
        }
        if config.train.average == "sma":
            settings["average_start"] = config.train.average_start
        self._settings = jax.tree.map(lambda value: np.asarray(value, jnp.result_type(float)), settings)
        self._key = np.array([0, config.seed], np.uint32)

        self._config, self._encoder = config, create_encoder(config.model.backbone, config.model.dtype)
        features, self._encoder_shapes = encoder_shapes(config, self.method.extra_channels)
        self.trainer = Trainer(
            method=build,
            encoder=self._encoder,
            augment=Recolour(config.data.colour_jitter, config.data.greyscale, config.data.inputs),
            num_domains=num_domains,
            num_classes=num_classes,
            num_features=features.shape[-1],
            batch_size=config.train.batch_size,
            microbatch=config.train.microbatch,
            num_channels=_blank_image(config, extra_channels=0).shape[-1],
        )
        self.frozen: dict[str, Any] | None = None  # only shapes, until there is a fresh or a restored state
        if config.model.frozen:
            self.trainer = dataclasses.replace(self.trainer, encoder=Given(), augment=lambda x, key: x, microbatch=0)
            self.frozen = self._encoder_shapes

    def shapes(self) -> TrainState:
        trained = self._encoder_shapes if self.frozen is None else {}
        return jax.eval_shape(self.trainer.init, trained, self._key, self._settings)

    def fresh_state(self, pretrained: dict[str, Any] | None) -> TrainState:
        if not pretrained:
            image = _blank_image(self._config, self.method.extra_channels)
            pretrained = jax.jit(self._encoder.init)(jax.random.fold_in(self._key, ENCODER), image)
        elif self.method.extra_channels:
            pretrained = add_input_channels(pretrained, self._encoder_shapes)
        if self.frozen is not None:
            self.frozen, pretrained = jax.device_get(pretrained), {}
        return jax.device_get(jax.jit(self.trainer.init)(pretrained, self._key, self._settings))

    def restored_state(self, stored: dict[str, Any]) -> TrainState:
        shapes = self.shapes()
        items = fill(self.to_items(shapes), stored)
        variables, training = items[PREDICTOR], items[TRAINING]
        if self.frozen is not None:
            self.frozen, variables = encoder_variables(variables), with_encoder(variables, {})
        params = training.get("params", variables["params"])
        learned = Learned(params, training["optimizer"], training["method"])
        average = None if shapes.average is None else variables["params"]
        return TrainState(training["step"], learned, variables["stats"], self._key, self._settings, average)  # type: ignore[arg-type]

    def to_items(self, state: TrainState) -> dict[str, Any]:
        """What a checkpoint holds of the state. The key and the settings follow from the config."""
        training = {"step": state.step, "optimizer": state.learned.opt_state, "method": state.learned.state}
        if state.average is not None:  # which is the predictor
            training["params"] = state.learned.params
        whole = state.variables if self.frozen is None else with_encoder(state.variables, self.frozen)
        return {PREDICTOR: whole, TRAINING: training}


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
