"""JSON that carries its own checksum. A flipped bit in JSON is often still JSON, so only a checksum finds it."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

SEAL = "checksum"


def sealed(content: Mapping[str, Any]) -> dict[str, Any]:
    return {**content, SEAL: _checksum(content)}


def unsealed(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content without its checksum. Raises a `ValueError` unless it is as it was sealed."""
    rest = {key: value for key, value in content.items() if key != SEAL}
    if content.get(SEAL) != _checksum(rest):
        raise ValueError("it differs from its checksum")
    return rest


def _checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
