"""What `con2em fit`, `con2em predict` and `con2em export` do. Results go to standard output."""

import argparse
import json
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from con2em_jax import console
from con2em_jax.config_files import load_config
from con2em_jax.errors import UserError, unknown_name
from con2em_jax.evaluation.export import export as export_model
from con2em_jax.evaluation.predict import write_predictions
from con2em_jax.evaluation.restored import restore
from con2em_jax.evaluation.torch_formats import WEIGHTS
from con2em_jax.parallel import hardware
from con2em_jax.storage import layout

_OWN_CODE = {"method.name": "method", "model.backbone": "backbone"}  # and the argument of `restore` for each


def fit(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    from con2em_jax.sites.estimate import format_estimate  # with Matplotlib, which the other commands don't need
    from con2em_jax.sites.fit import fit as fit_sites

    name = options.config or ("folder_finetune:erm" if options.finetune else "folder_frozen:erm")
    given = {"data.name": "folder", "data.test_domains": "", **overrides, "data.root": options.images}
    workdir = Path(options.workdir or Path("runs", f"fit-{Path(options.images).resolve().stem}"))
    summary = fit_sites(load_config(name, given), workdir)
    print(json.dumps(summary, indent=2) if options.json else format_estimate(summary))
    console.note(f"\nRead {workdir / layout.REPORT}. Use the model with:")
    console.note(f"  con2em predict --workdir={shlex.quote(str(workdir))} FILE_OR_FOLDER")


def predict(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    if options.threshold is not None and not 0 <= options.threshold <= 1:
        raise UserError(f"--threshold is a probability between 0 and 1, such as 0.9, not {options.threshold:g}.")
    hardware.configure_process()
    model = restore(options.workdir, options.step, **_own_code(overrides))
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    write_predictions(
        model,
        options.images,
        sys.stdout,
        classes=options.classes or (),
        all_probabilities=options.all_probabilities,
        threshold=options.threshold,
    )


def export(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    folder = export_model(options.workdir, options.out, options.step, **_own_code(overrides))
    if not (folder / WEIGHTS).exists():
        console.note(
            "Neither timm nor transformers has this model's architecture, so only the JAX function is written."
        )
    print(folder)


def _own_code(overrides: Mapping[str, str]) -> dict[str, str]:
    for key in overrides.keys() - _OWN_CODE:
        raise unknown_name("setting for a trained model", key, _OWN_CODE)
    return {_OWN_CODE[key]: value for key, value in overrides.items()}
