"""`estimate.json`: what `fit` learned from the held-out sites, for the summary of the model in the same directory."""

import json
from pathlib import Path
from typing import Any

from con2em_jax.base import files
from con2em_jax.storage import seals
from con2em_jax.storage.damage import DamagedError
from con2em_jax.storage.layout import ESTIMATE


def write(workdir: Path, steps: int, estimate: dict[str, Any]) -> None:
    files.write_atomically(workdir / ESTIMATE, json.dumps(seals.sealed({"steps": steps, **estimate}), indent=2) + "\n")


def read(workdir: Path, steps: int) -> dict[str, Any]:
    """Empty if there is none for a run of this length."""
    path = workdir / ESTIMATE
    if not path.exists():
        return {}
    try:
        estimate = json.loads(path.read_bytes())
        if seals.SEAL in estimate:  # which it is since format version 3
            estimate = seals.unsealed(estimate)
        temperature(estimate)  # raises if it is not there
        return estimate if estimate.pop("steps") == steps else {}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DamagedError(f"{path} is damaged.", command="`con2em fit`") from error


def temperature(estimate: dict[str, Any]) -> float:
    """1 for a fit on one site, which has nothing to calibrate on."""
    return float(estimate["calibration"]["temperature"]) if estimate["calibration"] else 1.0
