"""Reads `--shares`: how common each class is at a site."""

import math
from collections.abc import Mapping, Sequence

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.data.sources import names

_ROUNDING = 0.025  # by which class shares may miss a sum of 1
_EXAMPLE = "Give shares that sum to 1, such as --shares=ok:0.95,dent:0.05, or else --shares=even."


def read_shares(given: str | Mapping[str, float], classes: Sequence[str]) -> dict[str, float]:
    """Returns each class's share, from "even", "ok:0.95,dent:0.05" or a mapping. A class that is not named gets 0."""
    if isinstance(given, str) and names.folded(given.strip()) == "even":
        return dict.fromkeys(classes, 1 / len(classes))
    class_named, shares = {names.folded(name): name for name in classes}, {}
    for typed, value in _share_pairs(given) if isinstance(given, str) else given.items():
        if (name := class_named.get(names.folded(str(typed).strip()))) is None:
            raise UserError(f"--shares: {unknown_name('class', typed, classes)}")
        if name in shares:
            raise UserError(f"--shares names {name!r} twice. Keep one.")
        shares[name] = _share(name, value)
    total = sum(shares.values())
    if abs(total - 1) > _ROUNDING:
        raise UserError(f"--shares sum to {total:g}. {_EXAMPLE}")
    return {name: shares.get(name, 0) / total for name in classes}


def _share_pairs(text: str) -> list[tuple[str, str]]:
    """Splits text into names and shares. A name may hold commas, and colons in its last piece."""
    pairs, pieces = [], []
    for piece in text.strip(" ,").split(","):
        pieces.append(piece)
        if ":" in piece:
            name, _, share = ",".join(pieces).rpartition(":")
            pairs.append((name, share))
            pieces = []
    if pieces:
        raise UserError(f"--shares: {','.join(pieces)!r} is not CLASS:SHARE. {_EXAMPLE}")
    return pairs


def _share(name: str, value: str | float) -> float:
    try:
        share = float(value)
    except (TypeError, ValueError):
        share = math.nan
    if not 0 <= share <= 1:
        raise UserError(f"--shares: the share of {name!r} is {value!r}, and not a number from 0 to 1. {_EXAMPLE}")
    return share
