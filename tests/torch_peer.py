"""Loads an export with timm or transformers, and prints its classes and logits: python torch_peer.py EXPORT IMAGE..."""

import json
import sys
from pathlib import Path

import torch
from PIL import Image

folder, images = sys.argv[1], [Image.open(path).convert("RGB") for path in sys.argv[2:]]
if Path(folder, "preprocessor_config.json").exists():
    import transformers

    model, info = transformers.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")  # torchvision rounds otherwise
    logits = model(**processor(images, return_tensors="pt")).logits
    classes = [model.config.id2label[index] for index in range(logits.shape[1])]
else:
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits, classes = model(torch.stack([transform(image) for image in images])), model.pretrained_cfg["label_names"]
print(json.dumps({"classes": classes, "logits": logits.tolist()}))
