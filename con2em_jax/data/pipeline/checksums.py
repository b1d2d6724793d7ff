"""Tells whether a prepared copy is as it was written."""

import json
import zlib
from pathlib import Path

from con2em_jax.base import files

CHECKSUMS = "checksums.json"


def write(folder: Path) -> None:
    """Records each file's checksum and date."""
    recorded = {path.name: [_checksum(path), path.stat().st_mtime_ns] for path in folder.iterdir() if path.is_file()}
    files.write_atomically(folder / CHECKSUMS, json.dumps(recorded))


def are_right(folder: Path) -> bool:
    """Files of pictures are large, and check each record as it is read, so only a new date has them read here."""
    try:
        for name, (checksum, date) in json.loads((folder / CHECKSUMS).read_bytes()).items():
            path = folder / name
            is_doubted = path.suffix == ".json" or path.stat().st_mtime_ns != date
            if is_doubted and _checksum(path) != checksum:
                return False
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return False
    return True


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**20):
            checksum = zlib.crc32(piece, checksum)
    return checksum
