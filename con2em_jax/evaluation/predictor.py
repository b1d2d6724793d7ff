"""The encoder and the head as one function of images, on the devices."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax

from con2em_jax.data.colour import normalise
from con2em_jax.models.affine import Affine
from con2em_jax.parallel.devices import Devices, gather

IMAGES_AT_ONCE = 48  # on each device, unless `train.microbatch` is lower


def encode(encoder: nn.Module, variables: Mapping[str, Any], images: jax.Array) -> Any:
    """Features [n, F] of normalised images [n, H, W, C]. `variables` has the "params" and the frozen "stats"."""
    return encoder.apply({"params": variables["params"]["encoder"], **variables.get("stats", {})}, images)


def classify(params: Mapping[str, Any], features: jax.Array) -> Any:
    """Logits [..., K] of features [..., F]."""
    return Affine(len(params["head"]["bias"])).apply({"params": params["head"]}, features)


class Predictor:
    """Computes logits in batches of one size, so that it compiles once."""

    def __init__(self, encoder: nn.Module, devices: Devices, microbatch: int, inputs: str = "imagenet") -> None:
        self.devices = devices
        self.batch_size = devices.count * min(microbatch or IMAGES_AT_ONCE, IMAGES_AT_ONCE)

        def logits(variables: Mapping[str, Any], images: jax.Array) -> jax.Array:
            share = classify(variables["params"], encode(encoder, variables, normalise(images, inputs)))
            return gather(share, self.batch_size, axis=0)

        # (replicated variables, uint8 images [local devices, b, H, W, 3]) → [batch_size, K], on every host
        self.logits = devices.pmap(logits)
