"""A user's own encoder that sees every pixel where it lies, so that it can learn any toy picture."""

import flax.linen as nn


class Pixels(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.relu(nn.Dense(32)(images.reshape(images.shape[0], -1)))


ENCODER = Pixels()
