"""From a config to the step's static half and its state, fresh or restored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.config import user_code
from con2em_jax.data.images.colour import Recolour
from con2em_jax.encoders.catalog import encoder_of
from con2em_jax.encoders.description import Preprocessing
from con2em_jax.encoders.resnet import ResNet
from con2em_jax.encoders.weights import add_input_channels
from con2em_jax.inference.predictor import Head, encoder_variables, with_encoder
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import Learned
from con2em_jax.runtime import programs
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, fill
from con2em_jax.training.schedule import Schedule
from con2em_jax.training.step import ENCODER, Trainer, TrainState
from con2em_jax.training.tuning import Tuning


class Setup:
    """With `model.frozen`, the step knows only features. The encoder's variables wait here for the checkpoints."""

    def __init__(self, config: ConfigDict, num_domains: int, num_classes: int) -> None:
        self.method = find_method(config.method.name)
        build, numbers = self.method.bind({key: value for key, value in config.method.items() if key != "name"})
        settings = _numbers(config.train) | {"dropout": config.model.dropout, "method": numbers}
        self._settings = jax.tree.map(lambda value: np.asarray(value, jnp.result_type(float)), settings)
        self._key = np.array([0, config.seed], np.uint32)

        self.encoder, self.head = encoder_of(config), Head.of(config.method.name, config.train.batch_size)
        num_features, self._encoder_shapes = self.encoder.shapes(self.method.extra_channels)
        # Only shapes, until there is a fresh or a restored state.
        self.frozen = self._encoder_shapes if config.model.frozen else None
        recolour, preprocessing = Recolour(config.data.colour_jitter, config.data.greyscale), self.encoder.preprocessing
        tuning = Tuning.of(self.encoder, config.model.frozen_stages, config.model.lora_rank)
        self.trainer = Trainer(
            method=build,
            encoder=None if config.model.frozen else self.encoder.module,
            augment=_unchanged if config.model.frozen else programs.Partial(_augment, recolour, preprocessing),
            num_domains=num_domains,
            num_classes=num_classes,
            num_features=num_features,
            batch_size=config.train.batch_size,
            microbatch=0 if config.model.frozen else config.train.microbatch,
            num_channels=len(preprocessing.mean),
            is_symmetric=not user_code.is_file(config.method.name),
            optimizer=config.train.optimizer,
            heights=None if config.train.layer_decay == 1 else tuning.heights(self.encoder),
            schedule=Schedule.of(config.train),
            tuning=tuning,
            is_norm_live=config.model.batch_norm == "live",
            stage_widths=self.encoder.stage_widths if self.method.needs_stages else (),
            stem_width=self.encoder.module.stem_width if isinstance(self.encoder.module, ResNet) else 0,
            views=self.method.views,
            keeps_first=self.method.keeps_pretrained,
            segments=-(-config.train.steps // config.train.average_every) if config.train.average == "swad" else 0,
            tells_spread=user_code.is_file(config.method.name),
        )

    def shapes(self) -> TrainState:
        trained = self._encoder_shapes if self.frozen is None else {}
        return jax.eval_shape(self.trainer.init, trained, self._key, self._settings)

    def fresh_state(self, pretrained: dict[str, Any] | None, head: dict[str, Any] | None = None) -> TrainState:
        if not pretrained:
            image = self.encoder.blank_image(self.method.extra_channels)
            init = programs.shared(jax.jit, self.encoder.module.init)
            pretrained = init(jax.random.fold_in(self._key, ENCODER), image)
        elif self.method.extra_channels:
            pretrained = add_input_channels(pretrained, self._encoder_shapes)
        if self.frozen is not None:
            self.frozen, pretrained = jax.device_get(pretrained), {}
        return jax.device_get(programs.shared(jax.jit, self.trainer.init)(pretrained, self._key, self._settings, head))

    def restored_state(self, stored: dict[str, Any]) -> TrainState:
        items = fill(self.item_shapes(), stored)
        variables, training = items[PREDICTOR], items[TRAINING]
        if self.frozen is not None:
            self.frozen, variables = encoder_variables(variables), with_encoder(variables, {})
        return TrainState(
            step=training["step"],
            learned=Learned(training.get("params", variables["params"]), training["optimizer"], training["method"]),
            stats=training.get("stats", variables["stats"]),
            key=self._key,  # type: ignore[arg-type]
            settings=self._settings,
            average=training.get("average", variables["params"]) if "average_start" in self._settings else None,
            average_stats=training.get("average_stats", variables["stats"]) if "stats" in training else None,
            fixed=training.get("fixed"),
            first=training.get("first"),
            valley=training.get("valley"),
        )

    def to_items(self, state: TrainState) -> dict[str, Any]:
        """What a checkpoint holds of the state. The key and the settings follow from the config."""
        return self._items(state, state.variables)

    def item_shapes(self) -> dict[str, Any]:
        shapes = self.shapes()
        return self._items(shapes, jax.eval_shape(lambda state: state.variables, shapes))

    def _items(self, state: TrainState, variables: dict[str, Any]) -> dict[str, Any]:
        """The predictor, and for training whatever can't be read from that."""
        training = {"step": state.step, "optimizer": state.learned.opt_state, "method": state.learned.state}
        unseen = {name: own for name in ("fixed", "first", "valley") if (own := getattr(state, name)) is not None}
        if state.average is not None or unseen:
            training["params"] = state.learned.params
        if state.average_stats is not None:
            training["stats"] = state.stats
            training |= {} if state.valley is None else {"average_stats": state.average_stats}
        if unseen:
            training |= unseen | ({} if state.average is None else {"average": state.average})
        whole = variables if self.frozen is None else with_encoder(variables, self.frozen)
        return {PREDICTOR: whole, TRAINING: training}


def _numbers(train: ConfigDict) -> dict[str, Any]:
    """Of the `train.*` settings, for `Trainer.init`. An option that is off has none, and leaves the step alone."""
    numbers = {"learning_rate": train.learning_rate, "weight_decay": train.weight_decay, "steps": train.steps}
    optimizer = {"momentum": train.momentum} if train.optimizer == "sgd" else {}
    if train.optimizer == "adamw":
        numbers["weight_decay"], optimizer["decoupled_decay"] = 0.0, train.weight_decay
    for name, off in (("clip_norm", 0), ("head_factor", 1), ("layer_decay", 1)):
        if train[name] != off:
            optimizer[name] = train[name]
    numbers |= {name: train[name] for name in ("label_smoothing", "blend") if train[name]}
    if train.average != "none":
        numbers["average_start"] = train.average_start
    if train.average == "ema":
        numbers["average_decay"] = train.average_decay
    if train.average == "swad":
        numbers["average_every"] = train.average_every
    return numbers | {"optimizer": optimizer}


def _augment(recolour: Recolour, preprocessing: Preprocessing, image: jax.Array, key: jax.Array) -> jax.Array:
    return preprocessing.standardise(recolour(image, key))


def _unchanged(features: jax.Array, key: jax.Array) -> jax.Array:
    return features
