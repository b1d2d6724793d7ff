"""A user's own encoder, which compiles in a moment. It has one stage, and frozen statistics."""

import flax.linen as nn
import jax.numpy as jnp


class Tiny(nn.Module):
    @nn.compact
    def __call__(self, images, after_stage=None):
        x = nn.Dense(6, precision="highest")(images[:, ::4, ::4])
        if after_stage:
            x = after_stage(0, x)
        x = jnp.tanh(nn.BatchNorm(use_running_average=True)(x))
        return jnp.concatenate([x.mean(axis=(1, 2)), x[:, 0, 0] - x[:, -1, -1]], axis=1)


ENCODER = Tiny()
