"""Writes augmentation.json, torchvision's own results. Run it with the benchmark's Python, which has PyTorch."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

torch.manual_seed(0)
rng = np.random.default_rng(0)
pixels = rng.integers(256, size=(3, 4, 3), dtype=np.uint8)
pixels[0] = [(0, 0, 0), (255, 255, 255), (90, 90, 90), (200, 200, 10)]  # no hue, and tied channels
image = functional.to_tensor(pixels).double()
adjust = [functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation, functional.adjust_hue]

jitter = []
for order in itertools.permutations(range(4)):
    amounts = [*rng.uniform(0.7, 1.3, 3).round(3), round(rng.uniform(-0.3, 0.3), 3)]
    result = image
    for kind in order:
        result = adjust[kind](result, amounts[kind])
    jitter.append({"order": order, "amounts": amounts, "result": result.numpy().round(7).tolist()})

crops = []
for width, height in [(227, 227), (300, 200), (60, 400)]:
    blank = Image.new("RGB", (width, height))
    boxes = [transforms.RandomResizedCrop.get_params(blank, (0.7, 1), (3 / 4, 4 / 3)) for _ in range(20000)]
    deciles = np.quantile(boxes, np.arange(1, 10) / 10, axis=0)  # of top, left, height and width
    crops.append({"size": (width, height), "deciles": deciles.tolist()})

normalised = functional.normalize(functional.rgb_to_grayscale(image, 3), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
content = {
    "torchvision": torchvision.__version__,
    "pixels": pixels.tolist(),
    "jitter": jitter,
    "grey_normalised": normalised.numpy().round(7).tolist(),
    "resized": np.asarray(transforms.Resize((2, 2))(Image.fromarray(pixels))).tolist(),
    "crops": crops,
}
Path(__file__).with_name("augmentation.json").write_text(json.dumps(content) + "\n")
