"""From a config to the trainer and its state, which is either fresh or read from a checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.config import user_code
from con2em_jax.data.images.colour import Recolour
from con2em_jax.encoders.affine import init_affine
from con2em_jax.encoders.catalog import encoder_of
from con2em_jax.encoders.cut import Cut
from con2em_jax.encoders.description import Preprocessing
from con2em_jax.encoders.resnet import ResNet
from con2em_jax.encoders.weights import add_input_channels
from con2em_jax.inference.predictor import Head, encoder_variables, with_encoder
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import Params
from con2em_jax.methods.optimizer import Optimizer
from con2em_jax.runtime import devices, programs
from con2em_jax.storage.checkpoints import PREDICTOR, TRAINING, fill
from con2em_jax.training.options.option import AnyTrainer, plain
from con2em_jax.training.options.teacher import TEACHER, Taught, teacher_of, teacher_shapes
from con2em_jax.training.options.tuning import layers_above
from con2em_jax.training.options.user_method import guarded
from con2em_jax.training.options.wrap import with_options
from con2em_jax.training.passes import EncoderPasses
from con2em_jax.training.step import ENCODER, HEAD, Hyperparameters, Trainer, TrainState


class Setup:
    """The pieces of a run that follow from its config.

    Attributes:
      trainer: the pure step, inside the options that the config turns on.
      frozen: with `model.frozen`, the encoder's variables. The step then knows only features, so they wait here for
        the checkpoints. They are mere shapes until there is a fresh or a restored state.
      cut: with `train.stored_views`, the encoder's halves. The step then knows only the second.
      teacher: the second encoder, if the method needs one.
    """

    def __init__(self, config: ConfigDict, num_domains: int, num_classes: int, num_examples: int = 1) -> None:
        model, train = config.model, config.train
        self.method, self.encoder = find_method(config.method.name), encoder_of(config)
        self.head = Head.of(config.method.name, train.batch_size)
        num_features, self._encoder_shapes = self.encoder.shapes(self.method.extra_channels)
        self.frozen = self._encoder_shapes if model.frozen else None
        self.cut = Cut(self.encoder, model.frozen_stages) if train.stored_views else None

        build, numbers = self.method.bind({key: value for key, value in config.method.items() if key != "name"})
        self._hparams = _hyperparameters(config, numbers)
        self._key: Any = np.array([0, config.seed], np.uint32)

        is_users_method = user_code.is_file(config.method.name)
        passes = EncoderPasses(
            module=None if model.frozen else self.cut or self.encoder.module,
            num_features=num_features,
            num_channels=len(self.encoder.preprocessing.mean),
            stage_widths=self.encoder.stage_widths if self.method.needs_stages else (),
            stem_width=self.encoder.module.stem_width if isinstance(self.encoder.module, ResNet) else 0,
            microbatch=0 if model.frozen else train.microbatch,
            gather=devices.gather if is_users_method else devices.gather_for_loss,
        )
        recolour = Recolour(config.data.colour_jitter, config.data.greyscale)
        augment = programs.Partial(_augment, recolour, self.encoder.preprocessing)
        depths = None if train.layer_decay == 1 else layers_above(self.encoder, model.frozen_stages, model.lora_rank)
        trainer = Trainer(
            method=programs.Partial(guarded, build) if is_users_method else build,
            encoder=passes,
            augment=unchanged if model.frozen or self.cut else augment,
            num_domains=num_domains,
            num_classes=num_classes,
            batch_size=train.batch_size,
            optimizer=Optimizer(train.optimizer, layers_above=depths),
            views=self.method.views,
            num_examples=num_examples if self.method.needs_ids else 0,
        )
        self.trainer = with_options(trainer, config, self.encoder, self.method)
        self.teacher = teacher_of(config, self.encoder) if self.method.needs_teacher else None
        self._teacher_shapes = {TEACHER: teacher_shapes(config, self.teacher, num_classes)} if self.teacher else {}
        if self.teacher:
            self.trainer = Taught(self.trainer, self.teacher, self.encoder.preprocessing)

    def images_at_once(self, num_devices: int) -> int:
        """Returns the most images that one device encodes at a time."""
        trainer = plain(self.trainer)
        share = trainer.num_domains * -(-trainer.batch_size // num_devices)
        return min(trainer.encoder.microbatch or share, share)

    def shapes(self) -> TrainState:
        """Returns the state's shapes and types, without computing it."""
        encoder = {**self._encoder_shapes, **self._teacher_shapes} if self.frozen is None else {}
        return jax.eval_shape(programs.Partial(first_state, self.trainer), encoder, self._key, self._hparams)

    def fresh_state(
        self, pretrained: dict[str, Any] | None, head: Params | None = None, teacher: dict[str, Any] | None = None
    ) -> TrainState:
        """Returns the state before the first update, on the host. What is not given is drawn from the seed."""
        if not pretrained:
            image = self.encoder.blank_image(self.method.extra_channels)
            init_encoder = programs.shared(jax.jit, self.encoder.module.init)
            pretrained = init_encoder(jax.random.fold_in(self._key, ENCODER), image)
        elif self.method.extra_channels:
            pretrained = add_input_channels(pretrained, self._encoder_shapes)
        if self.frozen is not None:
            self.frozen, pretrained = jax.device_get(pretrained), {}
        if teacher:
            pretrained = {**pretrained, TEACHER: teacher}
        init = programs.shared(jax.jit, programs.Partial(first_state, self.trainer))
        return jax.device_get(init(pretrained, self._key, self._hparams, head))

    def to_items(self, state: TrainState) -> dict[str, Any]:
        """Returns the two items of a checkpoint: the weights that predict, and what else training needs to go on."""
        return self._with_frozen(self._trained_items(state))

    def item_shapes(self) -> dict[str, Any]:
        """Returns the shapes and types of `to_items`."""
        return self._with_frozen(jax.eval_shape(self._trained_items, self.shapes()))

    def restored_state(self, items: dict[str, Any]) -> TrainState:
        """Reverses `to_items`. The key and the hyperparameters follow from the config."""
        shapes, params, stats = self.shapes(), items[PREDICTOR]["params"], items[PREDICTOR].get("stats", {})
        if self.frozen is not None:
            self.frozen = fill(self._encoder_shapes, encoder_variables(items[PREDICTOR]))
        in_predictor = {"params": params, "average": params, "stats": stats, "average_stats": stats}
        parts = fill(_stored_parts(shapes), in_predictor | items[TRAINING])
        return TrainState(
            step=parts["step"],
            params=parts["params"],
            opt_state=parts["optimizer"],
            method_state=parts["method"],
            stats=parts["stats"],
            key=self._key,
            hparams=self._hparams,
            options={name: parts[name] for name in shapes.options},
        )

    def _trained_items(self, state: TrainState) -> dict[str, Any]:
        variables = self.trainer.variables(state)
        training = {
            name: tree
            for name, tree in _stored_parts(state).items()
            if tree is not variables["params"] and tree is not variables["stats"]  # so no weights are stored twice
        }
        return {PREDICTOR: variables, TRAINING: training}

    def _with_frozen(self, items: dict[str, Any]) -> dict[str, Any]:
        return items if self.frozen is None else items | {PREDICTOR: with_encoder(items[PREDICTOR], self.frozen)}


def first_state(
    trainer: AnyTrainer, encoder: dict[str, Any], key: jax.Array, hparams: Hyperparameters, head: Params | None = None
) -> TrainState:
    """Returns the state before the first update, from the encoder's variables. The head is random unless given."""
    sizes = plain(trainer).encoder.num_features, plain(trainer).num_classes
    variables = with_encoder({"params": {"head": head or init_affine(jax.random.fold_in(key, HEAD), *sizes)}}, encoder)
    return trainer.init(variables["params"], variables["stats"], key, hparams)


def unchanged(inputs: jax.Array, key: jax.Array) -> jax.Array:
    """Stands in for augmentation where there is none."""
    return inputs


def _augment(recolour: Recolour, preprocessing: Preprocessing, image: jax.Array, key: jax.Array) -> jax.Array:
    return preprocessing.standardise(recolour(image, key))


def _stored_parts(state: TrainState) -> dict[str, Any]:
    """Returns the state by the names that a checkpoint gives its parts."""
    parts = {"step": state.step, "params": state.params, "stats": state.stats}
    return parts | {"optimizer": state.opt_state, "method": state.method_state} | state.options


def _hyperparameters(config: ConfigDict, method_numbers: dict[str, Any]) -> Hyperparameters:
    """Leaves out each number of the optimizer that is at its neutral value, so that it costs the step nothing."""
    train, optimizer = config.train, {}
    if train.optimizer == "sgd":
        optimizer["momentum"] = train.momentum
    if train.optimizer == "adamw":
        optimizer["decoupled_decay"] = train.weight_decay
    for name, neutral in (("clip_norm", 0), ("head_factor", 1), ("layer_decay", 1)):
        if train[name] != neutral:
            optimizer[name] = train[name]
    hparams = Hyperparameters(
        learning_rate=train.learning_rate,
        weight_decay=0.0 if train.optimizer == "adamw" else train.weight_decay,
        dropout=config.model.dropout,
        method=method_numbers,
        optimizer=optimizer,
        num_steps=train.steps,
        label_smoothing=train.label_smoothing or None,
    )
    return jax.tree.map(lambda value: np.asarray(value, jnp.result_type(float)), hparams)
