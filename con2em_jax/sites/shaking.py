"""A picture as another site might have taken it: with another crop, resolution, exposure and colour."""

import numpy as np
from PIL import Image

REVISION = 1  # of `shaken`, which names its features in the store


def shaken(pixels: np.ndarray, digest: str) -> np.ndarray:
    """Changes uint8 [H, H, 3] at random. A picture's `digest` decides how, so every fit changes it alike."""
    rng, size = np.random.RandomState(int(digest[:8], 16)), len(pixels)  # whose stream NumPy keeps for good
    side = size * rng.uniform(0.6, 1)
    left, top = rng.uniform(0, size - side, 2)
    coarse = round(size * 2 ** rng.uniform(-2, 0))
    image = Image.fromarray(pixels).resize(
        (coarse, coarse), Image.Resampling.BILINEAR, (left, top, left + side, top + side)
    )
    rgb = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)) / 255

    gamma, gains = 2 ** rng.uniform(-0.7, 0.7), 2 ** rng.uniform(-0.3, 0.3, 3)
    saturation, contrast = rng.uniform(0.2, 1.6), rng.uniform(0.6, 1.4)
    rgb = gains * rgb**gamma
    grey = rgb.mean(axis=2, keepdims=True)
    rgb = grey + saturation * (rgb - grey)
    rgb = rgb.mean() + contrast * (rgb - rgb.mean())
    return np.rint(255 * rgb.clip(0, 1)).astype(np.uint8)
