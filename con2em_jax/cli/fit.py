"""What `con2em fit` and `con2em adapt` do. Their findings go to standard output."""

import argparse
import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from con2em_jax.base.text import printable
from con2em_jax.cli.models import DATA_FLAGS, user_files
from con2em_jax.runtime import console, hardware
from con2em_jax.storage import layout


def fit(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Makes a model from the photos of several sites, and prints the verdict."""
    from con2em_jax.sites import recipes, verdict
    from con2em_jax.sites.fit import fit_images  # with the trainer, which `adapt` does without

    hardware.configure_process()
    encoders = [name.strip() for name in (options.encoders or "").split(",") if name.strip()]
    if options.quick and options.finetune:  # model.weights are then the tuning's
        encoders = [recipes.QUICK_ENCODER]
    elif options.quick:
        overrides = {"model.weights": recipes.QUICK_ENCODER, **overrides}
    if options.labels:
        overrides = {**overrides, "data.corrections": str(Path(options.labels).resolve())}
    workdir = Path(options.workdir or Path("runs", f"fit-{Path(options.images).resolve().stem}"))
    recipe = {"encoders": encoders, "config": options.config or "", "finetune": options.finetune}
    summary = fit_images(options.images, workdir, overrides, **recipe, catch=options.catch)
    print(json.dumps(summary, indent=2) if options.json else verdict.format_summary(summary))
    _say_what_next(workdir)


def adapt(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Carries a fit's model to a new site, and prints what changed."""
    from con2em_jax.sites.adapt import adapt as adapt_model

    hardware.configure_process()
    root = Path(options.images).resolve()
    out = Path(options.out or Path("runs", f"adapt-{root.stem if root.is_file() else root.name}"))
    given = {
        flag: getattr(options, flag)
        for flag in ("labels", "shares", "catch", "count", "error_rate", "layout", "columns")
    }
    arguments = {flag: value for flag, value in given.items() if value is not None}
    summary = adapt_model(options.images, options.workdir, out, **arguments, **user_files(overrides, beside=DATA_FLAGS))
    print(json.dumps(summary, indent=2) if options.json else "\n".join(map(printable, summary["findings"])))
    _say_what_next(out)


def _say_what_next(folder: Path) -> None:
    console.note(f"\nRead {folder / layout.REPORT}. Use the model with:")
    console.note(f"  con2em predict --workdir={shlex.quote(str(folder))} FILE_OR_FOLDER")
