"""The encoder and a method's predictor as one function of images, on the devices."""

from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from con2em_jax.data.colour import normalise
from con2em_jax.methods.contract import Method, Params, Query
from con2em_jax.models.affine import affine
from con2em_jax.models.encoders import Given
from con2em_jax.parallel.devices import Devices, gather

IMAGES_AT_ONCE, FEATURES_AT_ONCE = 48, 512  # on each device, unless `train.microbatch` is lower
PADDING = -1


def encode(encoder: nn.Module, variables: Mapping[str, Any], images: jax.Array, **options: Any) -> Any:
    """Features [n, F] of normalised images [n, H, W, C]. `variables` has the "params" and the frozen "stats"."""
    return encoder.apply(encoder_variables(variables), images, **options)


def encoder_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The encoder's own collections, out of a predictor's variables."""
    return {"params": variables["params"].get("encoder", {}), **variables.get("stats", {})}


def with_encoder(variables: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse: a predictor's variables, with these as the encoder's."""
    stats = {name: collection for name, collection in own.items() if name != "params"}
    return {"params": {**variables["params"], "encoder": own.get("params", {})}, "stats": stats}


def few_images_at_once(config: ConfigDict | None = None) -> int:
    """For each device, where a batch may be mostly padding. A CPU is as fast with few."""
    most = 8 if jax.default_backend() == "cpu" else IMAGES_AT_ONCE
    return min(most, (config and config.train.microbatch) or most)


def head_on_features(params: Params, query: Query) -> jax.Array:
    return affine(params["head"], query.encode(query.images))


def logits_and_features(
    encoder: nn.Module, method: Method, config: ConfigDict, variables: Mapping[str, Any], pixels: Any, real: Any
) -> tuple[jax.Array, jax.Array]:
    """[n, K] and [n, F], of uint8 images, or of features that are `Given`.

    Where an image alone is no input for the encoder, as in ARM, F is 0.
    """
    images = pixels if isinstance(encoder, Given) else normalise(pixels, config.data.inputs)
    features = jnp.zeros((images.shape[0], 0)) if method.extra_channels else encode(encoder, variables, images)

    def encode_once(asked: jax.Array) -> jax.Array:
        return features if asked is images else encode(encoder, variables, asked)

    query = Query(images, real, encode_once, config.train.batch_size)
    return (method.predict or head_on_features)(variables["params"], query), features


class Predictor:
    """Computes logits in batches of one size, so that it compiles once. Each device answers a query of its own."""

    def __init__(
        self, encoder: nn.Module, method: Method, config: ConfigDict, devices: Devices, share: int = 0
    ) -> None:
        self.devices, self._test_batch = devices, method.test_batch
        usual = FEATURES_AT_ONCE if isinstance(encoder, Given) else IMAGES_AT_ONCE
        share = method.test_batch or share or min(config.train.microbatch or usual, usual)
        self.batch_size = devices.count * share

        def answer(variables: Mapping[str, Any], asked: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            found = logits_and_features(encoder, method, config, variables, *asked)
            return tuple(gather(values, self.batch_size, axis=0) for values in found)

        # (replicated variables, (uint8 images [local devices, b, H, W, 3], which of them are real [local devices, b]))
        # → logits [batch_size, K] and features [batch_size, F], on every host
        self.answer = devices.pmap(answer)

    def arrange(self, sizes: Sequence[int]) -> np.ndarray:
        """[batches, batch_size]: indices into the images of several domains laid end to end, and `PADDING`.

        Where a prediction depends on its mates, a query holds one domain, and is shuffled since files come by class.
        """
        order = np.arange(sum(sizes))
        if self._test_batch:
            domains = np.split(order, np.cumsum(sizes)[:-1])
            order = np.concatenate([_pad(np.random.default_rng(0).permutation(d), self._test_batch) for d in domains])
        return _pad(order, self.batch_size).reshape(-1, self.batch_size)


def _pad(indices: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(indices, (0, -len(indices) % multiple), constant_values=PADDING)
