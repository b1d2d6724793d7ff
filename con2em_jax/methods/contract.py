"""What a method is handed, and what it gives back.

A method is a factory of pure functions with its own small state, as in optax. It knows nothing of devices, padding or
microbatches: `Parts.encode` and `Parts.grad` do. Most methods give a loss to `minimise`. One that needs inner steps
or several optimizers writes its own `Rule` from the same parts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import jax
import optax

from con2em_jax.settings import Setting

Params = dict[str, Any]  # "encoder" and "head", which predict, and whatever the method adds
Metrics = dict[str, jax.Array]


class Batch(NamedTuple):
    """One step's examples: B from each of N source domains."""

    images: jax.Array  # [N, b, H, W, C], this device's share of each domain; `Parts.encode` takes them
    labels: jax.Array  # [N, B], those of the whole batch
    step: jax.Array  # the updates made so far


class Learned(NamedTuple):
    """All that an update changes."""

    params: Params
    opt_state: Any
    state: Any  # the method's own: for Con2EM, the bank


@dataclass(frozen=True)
class Parts:
    """The pieces that a method is built from.

    Attributes:
      encode: `(params, images [N, b, H, W, C]) → features [N, B, F]` of the whole batch, after dropout. It also takes
        some of the domains. Give a further pass in the same step its own `repeat=1, 2, …` for a new dropout mask.
      classify: `(params, features [..., F]) → logits [..., K]`.
      grad: as `jax.value_and_grad(f, has_aux=True)`, with the gradient of the whole batch on every device.
    """

    num_domains: int
    num_classes: int
    num_features: int
    learning_rate: jax.Array
    weight_decay: jax.Array
    encode: Callable[..., jax.Array]
    classify: Callable[[Params, jax.Array], jax.Array]
    grad: Callable[[Callable[..., Any]], Callable[..., Any]]

    def optimizer(self) -> optax.GradientTransformation:
        """The protocol's Adam. Its weight decay is coupled: it joins the gradient before the moments."""
        return optax.chain(optax.add_decayed_weights(self.weight_decay), optax.adam(self.learning_rate))


class Rule(NamedTuple):
    """A method's three pure functions. Draws are made apart from the update, so that a test can supply them."""

    init: Callable[[Params, jax.Array], Learned]  # (the encoder's and head's parameters, key)
    draw: Callable[[jax.Array, Batch], Any]  # (key, batch) → draws
    update: Callable[[Learned, Batch, Any], tuple[Learned, Metrics]]  # the metrics include "loss"


@dataclass(frozen=True)
class Method:
    """A method's entry in the catalogue.

    Attributes:
      title: its spelling in papers and in DomainBed's records.
      build: `(parts, **settings) → Rule`. Float settings arrive as arrays, so all their values share one program.
      settings: what `method.*` holds.
      presets: other settings that the method changes, by data set name and then by dotted key.
      packages: code beside the module of `build` that belongs to the method, for the hash that a run records.
    """

    title: str
    build: Callable[..., Rule]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    packages: tuple[ModuleType, ...] = ()


def minimise(
    parts: Parts,
    loss: Callable[[Params, Any, Batch, Any], tuple[jax.Array, tuple[Any, Metrics]]],
    *,
    init: Callable[[jax.Array], tuple[Params, Any]] = lambda key: ({}, ()),
    draw: Callable[[jax.Array, Batch], Any] = lambda key, batch: (),
) -> Rule:
    """The rule that takes one Adam step on a loss.

    Args:
      parts: as handed to the method.
      loss: `(params, state, batch, draws) → loss, (state, metrics)`.
      init: `key →` the parameters that the method adds, and its first state.
      draw: `(key, batch) → draws`.
    """
    optimizer = parts.optimizer()

    def init_learned(params: Params, key: jax.Array) -> Learned:
        added, state = init(key)
        return Learned(params | added, optimizer.init(params | added), state)

    def update(learned: Learned, batch: Batch, draws: Any) -> tuple[Learned, Metrics]:
        (value, (state, metrics)), gradients = parts.grad(loss)(learned.params, learned.state, batch, draws)
        updates, opt_state = optimizer.update(gradients, learned.opt_state, learned.params)
        params: Any = optax.apply_updates(learned.params, updates)
        return Learned(params, opt_state, state), {"loss": value, **metrics}

    return Rule(init_learned, draw, update)
