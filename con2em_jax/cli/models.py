"""What `con2em predict` and `con2em export` do. Results go to standard output."""

import argparse
import sys
from collections.abc import Collection, Mapping
from typing import Any

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.data.sources.options import Options, parse_columns, parse_layout
from con2em_jax.inference.export import export as export_model
from con2em_jax.inference.predict import write_predictions
from con2em_jax.inference.restore import open_model
from con2em_jax.runtime import hardware

_FILE_SETTINGS = {"method.name": "method", "model.backbone": "backbone"}  # and the argument of `restore` for each
DATA_FLAGS = ("data.layout", "data.columns")  # the settings that --layout and --columns stand for


def predict(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Prints a model's answers for some images, as CSV."""
    if options.threshold is not None and not 0 <= options.threshold <= 1:
        raise UserError(f"--threshold is a probability between 0 and 1, such as 0.9, not {options.threshold:g}.")
    hardware.configure_process()
    model, origin = open_model(options.workdir, options.step, **user_files(overrides, beside=DATA_FLAGS))
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    write_predictions(
        model,
        options.images,
        sys.stdout,
        classes=options.classes or (),
        all_probabilities=options.all_probabilities,
        threshold=options.threshold,
        unknown=options.unknown,
        per_group=options.per_group,
        options=Options(layout=parse_layout(options.layout or ""), columns=parse_columns(options.columns or "")),
        group_pattern=origin.config.data.group_pattern,
    )


def export(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Exports a model, and prints the export's folder."""
    forms = {flag: getattr(options, flag) for flag in ("onnx", "jax", "int8", "images")}
    print(export_model(options.workdir, options.out, options.step, **forms, **user_files(overrides)))


def user_files(overrides: Mapping[str, str], beside: Collection[str] = ()) -> dict[str, Any]:
    """Returns the arguments of `restore` that these settings give. Raises for others than those `beside`."""
    if unknown := sorted(overrides.keys() - {*_FILE_SETTINGS, *beside}):
        raise unknown_name("setting for a trained model", unknown[0], _FILE_SETTINGS)
    return {argument: overrides[key] for key, argument in _FILE_SETTINGS.items() if key in overrides}
