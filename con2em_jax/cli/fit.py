"""What `con2em fit` and `con2em adapt` do. Their findings go to standard output."""

import argparse
import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from con2em_jax.base.errors import unknown_name
from con2em_jax.base.text import printable
from con2em_jax.runtime import console
from con2em_jax.storage import layout


def fit(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    from con2em_jax.sites.estimate import format_estimate
    from con2em_jax.sites.fit import FINETUNE, QUICK, fit_images  # with the trainer, which `adapt` does without

    config = FINETUNE if options.finetune else QUICK if options.quick else options.config or ""
    encoders = [name.strip() for name in (options.encoders or "").split(",") if name.strip()]
    workdir = Path(options.workdir or Path("runs", f"fit-{Path(options.images).resolve().stem}"))
    summary = fit_images(options.images, workdir, overrides, encoders=encoders, config=config)
    print(json.dumps(summary, indent=2) if options.json else format_estimate(summary))
    _say_what_next(workdir)


def adapt(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    from con2em_jax.sites.adapt import adapt as adapt_model

    if unknown := sorted(overrides.keys() - {"model.backbone"}):
        raise unknown_name("setting for adapt", unknown[0], ["model.backbone"])
    out = Path(options.out or Path("runs", f"adapt-{Path(options.images).resolve().name}"))
    backbone = overrides.get("model.backbone")
    summary = adapt_model(
        options.images, options.workdir, out, labels=options.labels or (), shares=options.shares, backbone=backbone
    )
    print(json.dumps(summary, indent=2) if options.json else "\n".join(map(printable, summary["findings"])))
    _say_what_next(out)


def _say_what_next(folder: Path) -> None:
    console.note(f"\nRead {folder / layout.REPORT}. Use the model with:")
    console.note(f"  con2em predict --workdir={shlex.quote(str(folder))} FILE_OR_FOLDER")
