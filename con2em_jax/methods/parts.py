"""The pieces that methods are built from. Most give a loss to `minimise`; the others write their own `Rule`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from con2em_jax.base.errors import UserError
from con2em_jax.encoders.affine import affine
from con2em_jax.methods.contract import Batch, Learned, Metrics, Params, Rule
from con2em_jax.methods.optimizer import Optimizer
from con2em_jax.runtime import devices


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the loss ℓ of each example: [..., K] and [...] → [...]."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@dataclass(frozen=True)
class Teacher:
    """A second, frozen encoder with T features.

    Attributes:
      features: `batch →` its features [N, B, T] of the batch's images, which it resizes and standardises its own way.
    """

    num_features: int
    features: Callable[[Batch], jax.Array]
    _names: jax.Array | None

    @property
    def names(self) -> jax.Array:
        """The embedding of each class's name in `model.prompt`, [K, T]. Its length is the teacher's logit scale."""
        if self._names is None:
            raise UserError(
                "This method needs a teacher with a text tower. Set model.teacher to a whole CLIP or SigLIP."
            )
        return self._names


@dataclass(frozen=True)
class Parts:
    """What a method is handed: the problem's sizes, the network, gradients and the run's optimizer.

    Attributes:
      learning_rate: the run's, before the factors that `descend` applies, such as the schedule's.
      weight_decay: what joins the gradient. With AdamW it is 0, and each `descend` applies the decoupled decay.
      features: `(params, batch) →` the encoder's output for the whole batch, [N, B, F]. A function passed as
        `after_stage=` replaces each stage's output: `(stage, x [N, b, H, W, C]) → x`. That is this device's padded
        share, so a loss on the maps takes them from `read_maps`.
      dropout: `(features, repeat) → features`. Each `repeat` = 0, 1, … has its own mask in each step.
      label_smoothing: ε, or None without any.
      num_steps: the run's length.
      stage_widths: the channels of each of the encoder's stages, with `Method(needs_stages=True)`.
      stem_width: those of its stem, or 0 unless it shows that too.
      pretrained: the encoder's and the head's parameters before any update, with `Method(keeps_pretrained=True)`.
      views: the step's batch, once for each of `Method(views=)`, augmented anew. The first is the one handed over.
      teacher: a `Teacher`, with `Method(needs_teacher=True)`.
      num_examples: the training examples of all source domains, with `Method(needs_ids=True)`.
    """

    num_domains: int
    num_classes: int
    num_features: int
    num_channels: int
    learning_rate: jax.Array
    weight_decay: jax.Array
    features: Callable[..., jax.Array]
    dropout: Callable[[jax.Array, ArrayLike], jax.Array]
    label_smoothing: jax.Array | None = None
    optimizer: Optimizer = field(default_factory=Optimizer)
    num_steps: ArrayLike = 0
    stage_widths: tuple[int, ...] = ()
    stem_width: int = 0
    pretrained: Params | None = None
    views: tuple[Batch, ...] = ()
    teacher: Any = None
    num_examples: int = 0
    _read_maps: Any = None

    @property
    def map_widths(self) -> tuple[int, ...]:
        """The channels of each map that `read_maps` reads: the stem's, if the encoder shows it, then the stages'."""
        return (self.stem_width, *self.stage_widths) if self.stem_width else self.stage_widths

    def read_maps(
        self, params: Params, batch: Batch, read: Callable[..., Any], beside: Params | None = None
    ) -> tuple[jax.Array, list[Any]]:
        """Returns the `features` [N, B, F], and for each of the encoder's maps what `read` makes of it, [N, B, ...].

        `read` is given one image's map [H, W, C], and then its map under the parameters `beside`, if any. As it sees
        no other image, the result is the same on any devices and in microbatches.
        """
        return self._read_maps(params, batch, read, beside)

    def encode(self, params: Params, batch: Batch, repeat: ArrayLike = 0, **options: Any) -> jax.Array:
        """Returns z = f(x), after dropout: [N, B, F]. Give each further pass of a step its own `repeat`."""
        return self.dropout(self.features(params, batch, **options), repeat)

    def classify(self, params: Params, features: jax.Array) -> jax.Array:
        """Returns the logits h(z): [..., F] → [..., K]."""
        return affine(params["head"], features)

    def targets(self, labels: jax.Array) -> jax.Array:
        """Returns (1 − ε)·one-hot + ε/K: [...] → [..., K]."""
        one_hot = jax.nn.one_hot(labels, self.num_classes)
        return one_hot if self.label_smoothing is None else optax.smooth_labels(one_hot, self.label_smoothing)

    def cross_entropy(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns ℓ of each example, against the `targets` of its class: [..., K] and [...] → [...]."""
        if self.label_smoothing is None:
            return cross_entropy(logits, labels)
        return optax.softmax_cross_entropy(logits, self.targets(labels))

    def losses(self, params: Params, batch: Batch, repeat: ArrayLike = 0, **options: Any) -> jax.Array:
        """Returns the cross-entropy ℓ of each example: [N, B]."""
        return self.cross_entropy(self.classify(params, self.encode(params, batch, repeat, **options)), batch.labels)

    def risk(self, params: Params, batch: Batch, repeat: ArrayLike = 0) -> jax.Array:
        """Returns R̄, the mean of the `losses`."""
        return self.losses(params, batch, repeat).mean()

    def grad(self, loss: Callable[..., Any], *, of: Collection[str] = (), has_aux: bool = False) -> Callable[..., Any]:
        """Returns `jax.value_and_grad(loss)` for the whole batch, for the entries `of` the parameters or for all."""

        def value_and_grad(params: Params, *args: Any) -> Any:
            chosen = {name: params[name] for name in of or params}
            return devices.value_and_grad(lambda chosen: loss(params | chosen, *args), has_aux)(chosen)

        return value_and_grad

    def start(self, params: Params, state: Any = ()) -> Learned:
        """Returns these parameters with a fresh optimizer, and with the method's first state."""
        rates = self.learning_rate, self.weight_decay
        return Learned(params, {name: self.optimizer.of(name, *rates).init(params[name]) for name in params}, state)

    def descend(self, learned: Learned, gradients: Params, **options: Any) -> Learned:
        """Takes one optimizer step on each entry of the parameters that has a gradient. The others rest.

        `options` may replace `learning_rate`, `weight_decay`, and Adam's `b1` and `b2`.
        """
        options = {"learning_rate": self.learning_rate, "weight_decay": self.weight_decay} | options
        params, opt_state = dict(learned.params), dict(learned.opt_state)
        for name, gradient in self.optimizer.clip(gradients).items():
            optimizer = self.optimizer.of(name, **options)
            updates, opt_state[name] = optimizer.update(gradient, opt_state[name], params[name])
            params[name] = optax.apply_updates(params[name], updates)
        return learned._replace(params=params, opt_state=opt_state)


def minimise(
    parts: Parts,
    loss: Callable[[Params, Any, Batch, Any], tuple[jax.Array, tuple[Any, Metrics]]],
    *,
    init: Callable[[jax.Array], tuple[Params, Any]] = lambda key: ({}, ()),
    draw: Callable[[jax.Array, Batch], Any] = lambda key, batch: (),
    restart: jax.Array | None = None,
    later_rate: jax.Array | None = None,
) -> Rule:
    """Returns the rule that takes one optimizer step on a loss.

    Args:
      parts: as handed to the method.
      loss: `(params, state, batch, draws) → loss, (state, metrics)`.
      init: `key →` the parameters that the method adds, and its first state.
      draw: `(key, batch) → draws`.
      restart: a step before which the optimizer's moments and counter return to zero.
      later_rate: the learning rate from `restart` on.
    """

    def start(params: Params, key: jax.Array) -> Learned:
        added, state = init(key)
        return parts.start(params | added, state)

    def update(learned: Learned, batch: Batch, draws: Any) -> tuple[Learned, Metrics]:
        value_and_grad, rate = parts.grad(loss, has_aux=True), parts.learning_rate
        (value, (state, metrics)), gradients = value_and_grad(learned.params, learned.state, batch, draws)
        if restart is not None:
            opt_state = jax.tree.map(lambda x: jnp.where(batch.step == restart, 0, x), learned.opt_state)
            learned = learned._replace(opt_state=opt_state)
            if later_rate is not None:
                rate = jnp.where(batch.step < restart, rate, later_rate)
        return parts.descend(learned._replace(state=state), gradients, learning_rate=rate), {"loss": value, **metrics}

    return Rule(start, update, draw)
