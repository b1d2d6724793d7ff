"""`done`, which marks a run as finished and holds the checksums of its results."""

import json
import zlib
from pathlib import Path

from con2em_jax.base import files
from con2em_jax.storage import layout

NAMES = (layout.RECORDS, layout.SUMMARY, layout.CONFUSION, layout.FEATURES)


def mark_done(workdir: Path) -> None:
    checksums = {name: _checksum(workdir / name) for name in NAMES if (workdir / name).exists()}
    files.write_atomically(workdir / layout.DONE, json.dumps(checksums) + "\n")


def damaged(workdir: Path) -> list[str]:
    """The results that are missing or not as the run left them. Before format version 3, the marker was empty."""
    marker = workdir / layout.DONE
    try:
        checksums = json.loads(marker.read_bytes() or "{}") if marker.exists() else {}
    except ValueError:
        return [layout.DONE]
    if not isinstance(checksums, dict) or checksums.keys() - NAMES:
        return [layout.DONE]
    return [name for name, checksum in checksums.items() if _checksum(workdir / name) != checksum]


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes()) if path.is_file() else -1
