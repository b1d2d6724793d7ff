"""An encoder and a head as one function of images, on the devices.

Their `variables` hold "params", with the "encoder", the "head" and whatever a method adds, and "stats", with the
encoder's frozen collections. An ensemble's hold only `MEMBERS`: such variables, stacked along a first axis.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from con2em_jax.encoders.affine import affine
from con2em_jax.encoders.cut import Cut
from con2em_jax.encoders.description import Encoder
from con2em_jax.methods import find_method
from con2em_jax.methods.contract import Params, Query
from con2em_jax.runtime.devices import IMAGES_AT_ONCE, Devices, gather
from con2em_jax.runtime.programs import Partial

FEATURES_AT_ONCE = 512  # on each device, unless `train.microbatch` is lower
PADDING = -1
MEMBERS = "members"

Variables = Mapping[str, Any]
Queries = tuple[Any, Any]  # inputs [local devices, b, ...], and which of them are real [local devices, b]


def head_on_features(params: Params, query: Query) -> jax.Array:
    """Returns the logits of the usual head, an affine layer on the encoder's features."""
    return affine(params["head"], query.encode(query.images))


class Head(NamedTuple):
    """How features become logits: by the affine layer "head", unless a method has a predictor of its own."""

    method: str = ""  # that method, which gave the fields below
    predict: Callable[[Params, Query], jax.Array] = head_on_features
    batch_size: int = 1  # B, as in training
    test_batch: int = 0
    extra_channels: int = 0

    @classmethod
    def of(cls, name: str, batch_size: int) -> "Head":
        """Returns the head that the method of this name trains."""
        method = find_method(name)
        if method.predict is None:
            return cls(test_batch=method.test_batch)
        return cls(name, method.predict, batch_size, method.test_batch, method.extra_channels)


def encoder_variables(variables: Variables) -> dict[str, Any]:
    """Returns the encoder's part of `variables`, as its Flax module takes them."""
    return {"params": variables["params"].get("encoder", {}), **variables.get("stats", {})}


def with_encoder(variables: Variables, of_encoder: Variables) -> dict[str, Any]:
    """Returns `variables` with the encoder's part replaced. It is the reverse of `encoder_variables`."""
    stats = {name: collection for name, collection in of_encoder.items() if name != "params"}
    return {"params": {**variables["params"], "encoder": of_encoder.get("params", {})}, "stats": stats}


def logits_and_features(
    encoder: Encoder | Cut | None, head: Head, variables: Variables, inputs: jax.Array, real: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns logits [n, K] and features [n, F] of uint8 images, of a cut's activations, or else of stored features.

    An ensemble gives the mean of its members' logits, and their features side by side.
    """
    if MEMBERS in variables:  # a loop, so that one member's program and activations serve all
        of_member = functools.partial(logits_and_features, encoder, head, inputs=inputs, real=real)
        logits, features = jax.lax.map(of_member, variables[MEMBERS])
        return logits.mean(axis=0), jnp.concatenate(list(features), axis=1)

    images = encoder.preprocessing(inputs) if encoder else inputs
    encoded: list[jax.Array] = []

    def encode(asked: jax.Array) -> jax.Array:
        if asked is images and encoded:
            return encoded[0]
        encoded.append(encoder.features(encoder_variables(variables), asked) if encoder else asked)
        return encoded[-1]

    if not head.extra_channels:  # with those, as in ARM, only the predictor can make the encoder's input
        encode(images)
    logits = head.predict(variables["params"], Query(images, real, encode, head.batch_size))
    return logits, encoded[0]


class Predictor:
    """Computes logits in batches of one size, so that it compiles once. Each device answers a query of its own."""

    def __init__(self, encoder: Encoder | Cut | None, head: Head, devices: Devices, microbatch: int = 0) -> None:
        self.encoder, self.head, self.devices = encoder, head, devices
        most = IMAGES_AT_ONCE if encoder else FEATURES_AT_ONCE
        self.batch_size = devices.count * (head.test_batch or min(microbatch or most, most))

    def answer(self, variables: Variables, queries: Queries) -> tuple[Any, Any]:
        """Returns logits [batch_size, K] and features [batch_size, F] on every host, from replicated variables."""
        return self._program(variables, queries)

    def arrange(self, sizes: Sequence[int]) -> np.ndarray:
        """Returns [batches, batch_size]: indices into the images of several domains laid end to end, and `PADDING`.

        Where a prediction depends on the other images, a query holds one domain, shuffled since files come by class.
        """
        order = np.arange(sum(sizes))
        if self.head.test_batch:
            shuffled = [np.random.default_rng(0).permutation(rows) for rows in np.split(order, np.cumsum(sizes)[:-1])]
            order = np.concatenate([_pad(rows, self.head.test_batch) for rows in shuffled])
        return _pad(order, self.batch_size).reshape(-1, self.batch_size)

    @functools.cached_property
    def _program(self) -> Callable[[Variables, Queries], tuple[jax.Array, jax.Array]]:
        program = self.devices.pmap(Partial(_answer, self.encoder, self.head, self.batch_size))
        return self.encoder.with_compiler_options(program) if self.encoder else program


def _answer(
    encoder: Encoder | Cut | None, head: Head, batch_size: int, variables: Variables, query: Queries
) -> tuple[jax.Array, jax.Array]:
    logits, features = logits_and_features(encoder, head, variables, *query)
    return gather(logits, batch_size, axis=0), gather(features, batch_size, axis=0)


def _pad(indices: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(indices, (0, -len(indices) % multiple), constant_values=PADDING)
