"""JSON that carries its own checksum. A flipped bit in JSON is often still JSON, so only a checksum finds it."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

SEAL = "checksum"


def sealed(content: Mapping[str, Any], seal: str = SEAL) -> dict[str, Any]:
    """The content with its checksum under the key `seal`."""
    return {**content, seal: _checksum(content)}


def unsealed(content: Mapping[str, Any], seal: str = SEAL) -> dict[str, Any]:
    """The content without its checksum. Raises a `ValueError` unless it is as it was sealed."""
    rest = {key: value for key, value in content.items() if key != seal}
    if content.get(seal) != _checksum(rest):
        raise ValueError("it differs from its checksum")
    return rest


def _checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
