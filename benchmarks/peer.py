"""The peer: ERM in plain PyTorch, with torchvision's ResNet and transforms, frozen batch norm and Adam.

As a script it runs trial 0 of one of our configs: python -m benchmarks.peer PACS WORKDIR --steps=300
"""

import argparse
import hashlib
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision import datasets, models, transforms
from tqdm import tqdm

from benchmarks.worker import Workload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LAYOUTS = {"default": torch.contiguous_format, "channels-last": torch.channels_last}
TO_INPUT = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
torch.backends.cudnn.benchmark = True


class Recipe(NamedTuple):
    backbone: str
    weights: str
    image_size: int
    batch_size: int  # for each domain
    learning_rate: float
    eval_every: int


# The peer's environment lacks our package, so it can't read these from configs/.
RECIPES = {
    "pacs_cpu": Recipe("resnet18", "timm/resnet18.a1_in1k", 112, 16, 3e-4, 100),
    "pacs_short": Recipe("resnet50", "timm/resnet50.tv_in1k", 224, 8, 5e-5, 200),
}


def device() -> Workload:
    return lambda: f"{DEVICE}, torch {torch.__version__}"


def update(
    backbone: str,
    size: int,
    images: int,
    layout: str,
    dtype: str = "float32",
    compiled: bool = False,
    weights: str = "",
    steps: int = 1,
) -> Workload:
    """`steps` in a row, with no read by the host between them. With bfloat16 they run under autocast."""
    model, x, y = _example(backbone, size, images, layout, weights)
    optimizer = torch.optim.Adam(model.parameters(), 5e-5, fused=compiled or None)
    model = torch.compile(model) if compiled else model
    return lambda: [_step(model, optimizer, x, y, dtype) for _ in range(steps)][-1].item()


def forward(backbone: str, size: int, images: int, layout: str, dtype: str = "float32") -> Workload:
    model, x, _ = _example(backbone, size, images, layout)
    return torch.inference_mode()(_autocast(dtype)(lambda: model(x).sum().item()))


def encode(weights: str, images: int, dtype: str = "float32") -> Workload:
    """transformers' image tower, with its default attention, on input that is already normalised."""
    import transformers  # slow to import, and only this needs it

    model = transformers.AutoModel.from_pretrained(weights, dtype=dtype)
    tower = getattr(model, "vision_model", model).to(DEVICE).eval()
    x = torch.randn(images, 3, 224, 224, dtype=model.dtype)
    return torch.inference_mode()(lambda: sum(len(tower(few.to(DEVICE)).pooler_output.cpu()) for few in x.split(8)))


@torch.inference_mode()
def features(weights: str, picture: str) -> Workload:
    """What docs/encoders.md calls a family's features, with the library's own standardisation of the picture."""
    import timm
    import transformers

    image = Image.open(picture)
    if weights.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{weights}", pretrained=True, num_classes=0).eval()
        data = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0}
        return model(timm.data.create_transform(**data)(image)[None]).tolist

    model = transformers.AutoModel.from_pretrained(weights, dtype=torch.float32).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(weights, backend="pil")
    x = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
    output, kind = getattr(model, "get_image_features", model)(x), model.config.model_type
    if kind.startswith("dinov2"):
        patches = output.last_hidden_state[:, 1 + getattr(model.config, "num_register_tokens", 0) :]
        return torch.cat([output.pooler_output, patches.mean(1)], 1).tolist
    return (output.last_hidden_state[:, 0] if kind in ("vit", "deit") else output.pooler_output.flatten(1)).tolist


def pipeline(root: str, workers: int, batches: int) -> Workload:
    """Delivers batches of 4 × 24 training images to the device, with no head start."""
    domains = [datasets.ImageFolder(folder, _augmentation(224)) for folder in _domains(root)]
    loader = _balanced(domains, 24, batches, workers if workers > 1 else 0)

    def work() -> None:
        for x, _ in loader:
            x.to(DEVICE)

    return work


def main(root: str, workdir: Path, config: str, target: str, steps: int, workers: int, layout: str) -> None:
    torch.manual_seed(0)
    recipe = RECIPES[config]
    plain = transforms.Compose([transforms.Resize((recipe.image_size,) * 2), *TO_INPUT])
    train, scored = [], {}
    for index, folder in enumerate(_domains(root)):
        whole = datasets.ImageFolder(folder, plain)
        rows = np.arange(len(whole))
        np.random.RandomState(int(hashlib.md5(str((0, index)).encode()).hexdigest(), 16) % 2**31).shuffle(rows)
        outside, inside = np.split(rows, [len(rows) // 5])
        scored[f"{folder.name}/out"] = Subset(whole, outside)
        if folder.name == target:
            scored[f"{target}/in"] = Subset(whole, inside)
        else:
            train.append(Subset(datasets.ImageFolder(folder, _augmentation(recipe.image_size)), inside))

    model = _model(recipe.backbone, layout, recipe.weights)
    optimizer, history, losses = torch.optim.Adam(model.parameters(), recipe.learning_rate), [], []
    workdir.mkdir(parents=True)
    for step, (x, y) in enumerate(tqdm(_balanced(train, recipe.batch_size, steps, workers)), 1):
        losses.append(_step(model, optimizer, x.to(DEVICE, memory_format=LAYOUTS[layout]), y.to(DEVICE)))
        if step % recipe.eval_every == 0:
            accuracy = {name: _accuracy(model, part, workers) for name, part in scored.items()}
            history.append(
                {
                    "selected_step": step,
                    "loss": torch.stack(losses[-recipe.eval_every :]).mean().item(),
                    "val_accuracy": np.mean([value for name, value in accuracy.items() if not name.startswith(target)]),
                    "test_accuracy": accuracy[f"{target}/in"],
                }
            )
            torch.save([model.state_dict(), optimizer.state_dict()], workdir / f"{step}.pt")
    (workdir / "summary.json").write_text(json.dumps(max(history, key=lambda line: line["val_accuracy"], default={})))


def _domains(root: str) -> list[Path]:
    return sorted(path for path in Path(root).iterdir() if path.is_dir())


def _augmentation(size: int) -> transforms.Compose:
    crop = [transforms.RandomResizedCrop(size, (0.7, 1)), transforms.RandomHorizontalFlip()]
    return transforms.Compose(
        [*crop, transforms.ColorJitter(0.3, 0.3, 0.3, 0.3), transforms.RandomGrayscale(), *TO_INPUT]
    )


def _balanced(domains: list[Any], size: int, steps: int, workers: int) -> DataLoader:
    bounds = list(itertools.pairwise(np.cumsum([0, *map(len, domains)])))
    batches = [torch.cat([torch.randint(low, high, (size,)) for low, high in bounds]).tolist() for _ in range(steps)]
    return DataLoader(
        ConcatDataset(domains), batch_sampler=batches, num_workers=workers, persistent_workers=workers > 0
    )


def _model(backbone: str, layout: str, name: str = "") -> torch.nn.Module:
    name = name or f"timm/{backbone}.a1_in1k"
    try:
        weights = hf_hub_download(name, "model.safetensors", local_files_only=True)
    except FileNotFoundError:
        weights = hf_hub_download(name, "model.safetensors")
    model = getattr(models, backbone)()
    model.load_state_dict(load_file(weights))
    model.fc = torch.nn.Linear(model.fc.in_features, 7)
    return model.to(DEVICE, memory_format=LAYOUTS[layout]).eval()  # which freezes the statistics, and nothing else


def _example(backbone: str, size: int, images: int, layout: str, weights: str = "") -> Any:
    x = torch.randn(images, 3, size, size, device=DEVICE).contiguous(memory_format=LAYOUTS[layout])
    return _model(backbone, layout, weights), x, torch.randint(7, (images,), device=DEVICE)


def _step(
    model: Any, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor, dtype: str = "float32"
) -> Any:
    optimizer.zero_grad()
    with _autocast(dtype):
        loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _autocast(dtype: str) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bfloat16")


@torch.inference_mode()
def _accuracy(model: torch.nn.Module, part: Dataset, workers: int) -> float:
    loader = DataLoader(part, 48, num_workers=workers)
    return sum((model(x.to(DEVICE)).argmax(1).cpu() == y).sum().item() for x, y in loader) / len(part)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="PACS's folder")
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--config", choices=RECIPES, default="pacs_cpu")
    parser.add_argument("--target", choices=("art_painting", "cartoon", "photo", "sketch"), default="sketch")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--workers", type=int, default=0, help="processes that load images")
    parser.add_argument("--layout", choices=LAYOUTS, default="default")
    main(**vars(parser.parse_args()))
