"""`estimate.json`: what `fit` learned from the held-out sites, about the model in the same directory."""

import json
from pathlib import Path
from typing import Any

from con2em_jax import files
from con2em_jax.errors import UserError
from con2em_jax.storage.layout import ESTIMATE


def write(workdir: Path, steps: int, estimate: dict[str, Any]) -> None:
    files.write_atomically(workdir / ESTIMATE, json.dumps({"steps": steps, **estimate}, indent=2) + "\n")


def read(workdir: Path, steps: int) -> dict[str, Any]:
    """Empty if there is none for a run of this length."""
    try:
        estimate = json.loads((workdir / ESTIMATE).read_bytes()) if (workdir / ESTIMATE).exists() else {"steps": None}
        return estimate if estimate.pop("steps") == steps else {}
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise UserError(
            f"Cannot read {workdir / ESTIMATE}: {error!r}. Delete it, and run `con2em fit` again."
        ) from error
