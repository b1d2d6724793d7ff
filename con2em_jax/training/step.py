"""The train state, and the pure step that every method shares.

This is the protocol's plain step. Averaging, LoRA, live batch norm and the like wrap it, and are in `options`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from con2em_jax.methods.contract import Batch, Learned, Metrics, Params, Rule
from con2em_jax.methods.optimizer import Optimizer
from con2em_jax.methods.parts import Parts
from con2em_jax.runtime import devices
from con2em_jax.training.passes import EncoderPasses

# The random streams. A step's key is the root key folded with its stream, and then with the step.
ENCODER, HEAD, METHOD, COLOUR, DROPOUT, DRAWS, ADAPTERS = range(7)

# One device's part of a batch: images [N, b, H, W, C] and labels [N, b], with b examples from each of N domains.
# The examples' ids [N, b] follow if the method needs them.
Share = tuple[jax.Array, ...]


class Hyperparameters(NamedTuple):
    """The settings that fix no shape. They travel as arrays, so runs that differ only in them share one program."""

    learning_rate: Any
    weight_decay: Any
    dropout: Any
    method: dict[str, Any]  # the method's numbers, such as Con2EM's α and β
    optimizer: dict[str, Any]  # the numbers of an `Optimizer`, such as SGD's momentum
    num_steps: Any = 0
    label_smoothing: Any = None


class TrainState(NamedTuple):
    """All that one step hands to the next. It holds arrays only, and is the same on every device."""

    step: jax.Array  # the number of updates so far
    params: Params  # "encoder", "head", and whatever the method adds
    opt_state: dict[str, Any]
    method_state: Any  # for Con2EM, this is the momentum bank
    stats: dict[str, Any]  # the encoder's other collections, such as batch norm's frozen statistics
    key: jax.Array
    hparams: Hyperparameters
    options: dict[str, Any]  # what the options keep, each under its name


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The pure functions of training, with all that is fixed when they are compiled.

    Attributes:
      method: builds the method's update rule, as `(parts, **numbers) → Rule`.
      encoder: runs the encoder on this device's images, and gathers the features from all devices.
      augment: turns one image into the encoder's input, as `(image, key) → input`.
      batch_size: B, the examples from each domain, over all devices.
      views: how many times each image is augmented. With several, a share's images are [N, b, views, H, W, C].
      num_examples: how many there are to train on, or 0 unless the method needs their ids.
    """

    method: Callable[..., Rule]
    encoder: EncoderPasses
    augment: Callable[[jax.Array, jax.Array], jax.Array]
    num_domains: int
    num_classes: int
    batch_size: int
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    views: int = 1
    num_examples: int = 0

    def init(self, params: Params, stats: dict[str, Any], key: jax.Array, hparams: Hyperparameters) -> TrainState:
        """Returns the state before the first update, given the parameters of the encoder and the head."""
        state = TrainState(jnp.zeros((), jnp.int32), params, {}, (), stats, key, hparams, options={})
        params, opt_state, method_state = self._rule(state).init(params, jax.random.fold_in(key, METHOD))
        return state._replace(params=params, opt_state=opt_state, method_state=method_state)

    def step(self, state: TrainState, share: Share) -> tuple[TrainState, Metrics]:
        """Makes one update from this device's share of the batch. It runs under `jax.pmap`."""
        views = self._augmented(state, share)
        rule, batch = self._rule(state, views), views[0]

        draws = rule.draw(_step_key(state, DRAWS), batch)
        learned = Learned(state.params, state.opt_state, state.method_state)
        (params, opt_state, method_state), metrics = rule.update(learned, batch, draws)

        state = state._replace(step=state.step + 1, params=params, opt_state=opt_state, method_state=method_state)
        return state, devices.average(metrics)

    def variables(self, state: TrainState) -> dict[str, Any]:
        """Returns the weights that predict."""
        return {"params": state.params, "stats": state.stats}

    def _augmented(self, state: TrainState, share: Share) -> tuple[Batch, ...]:
        """Returns the batch once for each view, with this device's images and the labels of all devices."""
        images, *local = share
        labels, *ids = (devices.gather(values, self.batch_size, axis=1) for values in local)

        # An example's key follows its place in the whole batch, so it is the same on any number of devices.
        places = jnp.arange(self.num_domains)[:, None] * self.batch_size + devices.local_places(images.shape[1])
        key = _step_key(state, COLOUR)
        augment = jax.vmap(jax.vmap(lambda image, place: self.augment(image, jax.random.fold_in(key, place))))

        views = [images] if self.views == 1 else jnp.unstack(images, axis=2)
        augmented = (augment(view, places + i * labels.size) for i, view in enumerate(views))
        return tuple(Batch(view, labels, state.step, *ids) for view in augmented)

    def _rule(self, state: TrainState, views: tuple[Batch, ...] = ()) -> Rule:
        """Builds the method from this step's parts: the sizes, the encoder, dropout and the optimizer."""
        hparams, encoder = state.hparams, self.encoder
        parts = Parts(
            num_domains=self.num_domains,
            num_classes=self.num_classes,
            num_features=encoder.num_features,
            num_channels=encoder.num_channels,
            stage_widths=encoder.stage_widths,
            stem_width=encoder.stem_width,
            features=functools.partial(encoder.features, state.stats),
            _read_maps=functools.partial(encoder.read_maps, state.stats),
            dropout=functools.partial(_dropout, state),
            optimizer=dataclasses.replace(self.optimizer, **hparams.optimizer),
            learning_rate=hparams.learning_rate,
            weight_decay=hparams.weight_decay,
            label_smoothing=hparams.label_smoothing,
            num_steps=hparams.num_steps,
            num_examples=self.num_examples,
            views=views,
        )
        return self.method(parts, **hparams.method)


def _dropout(state: TrainState, features: jax.Array, repeat: ArrayLike) -> jax.Array:
    keep = 1 - state.hparams.dropout
    kept = jax.random.bernoulli(jax.random.fold_in(_step_key(state, DROPOUT), repeat), keep, features.shape)
    return jnp.where(kept, features / keep, 0)


def _step_key(state: TrainState, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(state.key, stream), state.step)
