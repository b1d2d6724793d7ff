"""Passes through the encoder. The encoder sees this device's images as one flat batch, and a method sees all domains.

Only this file knows of devices, padding and microbatches, so a loss is the same with any of them.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from con2em_jax.encoders.cut import Cut
from con2em_jax.encoders.precision import widen
from con2em_jax.methods.contract import Batch, Params
from con2em_jax.runtime import devices


class Pass(NamedTuple):
    """One application of the encoder, which an option may change before it is made."""

    module: nn.Module | Cut
    params: Any
    stats: Mapping[str, Any]
    batch: Batch  # that the images come from
    is_reference: bool = False  # whether the weights are only there to be compared with


Forward = Callable[..., Any]  # (pass, images [n, H, W, C], **arguments of the module) → features [n, F]


def forward(pass_: Pass, images: jax.Array, **arguments: Any) -> Any:
    """Applies the encoder."""
    return pass_.module.apply({"params": pass_.params, **pass_.stats}, images, **arguments)


@dataclass(frozen=True)
class EncoderPasses:
    """Gives a method `Parts.features` and `Parts.read_maps`.

    Attributes:
      module: the encoder. With a `Cut` a batch holds activations in place of the images, and with None features.
      num_channels: the channels of the encoder's input.
      stage_widths: the channels of each stage, for a method that works between them.
      stem_width: the channels of the stem, or 0 unless the encoder shows it through `after_stem`.
      microbatch: the most images that a device encodes at once, or 0 for no bound.
      gather: joins the devices' shares into the whole batch.
    """

    module: nn.Module | Cut | None
    num_features: int
    num_channels: int = 3
    stage_widths: tuple[int, ...] = ()
    stem_width: int = 0
    microbatch: int = 0
    gather: Callable[..., jax.Array] = devices.gather_for_loss
    forward: Forward = forward

    def features(self, stats: Mapping[str, Any], params: Params, batch: Batch, after_stage: Any = None) -> jax.Array:
        """Returns the features [N, B, F] of the whole batch."""
        if self.module is None:
            return batch.whole(batch.images)
        encode = functools.partial(self.forward, Pass(self.module, params["encoder"], stats, batch))
        if after_stage:

            def on_flat_maps(stage: int, maps: jax.Array) -> jax.Array:
                return after_stage(stage, _by_domain(batch, maps)).reshape(maps.shape)

            encode = functools.partial(encode, after_stage=on_flat_maps)
        return self._on_whole_batch(encode, batch)

    def read_maps(
        self, stats: Mapping[str, Any], params: Params, batch: Batch, read: Callable[..., Any], beside: Params | None
    ) -> tuple[jax.Array, list[Any]]:
        """Returns the features, and what `read` makes of each image's maps, alone or `beside` other weights' maps."""
        assert self.module is not None
        trained = Pass(self.module, params["encoder"], stats, batch)

        def encode(images: jax.Array) -> tuple[jax.Array, list[Any]]:
            features, maps = self._with_maps(trained, images)
            if not beside:
                return features, [jax.vmap(read)(stage) for stage in maps]
            _, references = self._with_maps(trained._replace(params=beside["encoder"], is_reference=True), images)
            return features, [jax.vmap(read)(*pair) for pair in zip(maps, references, strict=True)]

        return self._on_whole_batch(encode, batch)

    def _with_maps(self, pass_: Pass, images: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        maps = []

        def keep(x: jax.Array) -> jax.Array:
            maps.append(widen(x))
            return x

        stem = {"after_stem": keep} if self.stem_width else {}
        return self.forward(pass_, images, after_stage=lambda stage, x: keep(x), **stem), maps

    def _on_whole_batch(self, encode: Callable[[jax.Array], Any], batch: Batch) -> Any:
        flat_images = batch.images.reshape(-1, *batch.images.shape[2:])
        local = in_microbatches(encode, flat_images, self.microbatch)
        return jax.tree.map(lambda x: self.gather(_by_domain(batch, widen(x)), batch.labels.shape[1], axis=1), local)


def in_microbatches(encode: Callable[[jax.Array], Any], images: jax.Array, limit: int) -> Any:
    """Returns `encode(images)`, holding the activations of at most `limit` images at a time.

    Only the outputs are kept, and the backward pass encodes each piece again. That costs a second forward pass, but
    unlike gradient accumulation it is exact for a loss that couples the examples.
    """
    if not 0 < limit < len(images):
        return encode(images)
    num_pieces = -(-len(images) // limit)
    padding = [(0, -len(images) % num_pieces)] + [(0, 0)] * (images.ndim - 1)
    pieces = jnp.pad(images, padding, mode="edge").reshape(num_pieces, -1, *images.shape[1:])
    outputs = jax.lax.map(jax.checkpoint(encode, prevent_cse=False), pieces)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(images)], outputs)


def _by_domain(batch: Batch, x: jax.Array) -> jax.Array:
    """Reshapes [N·b, ...] to [N, b, ...]."""
    return x.reshape(*batch.images.shape[:2], *x.shape[1:])
