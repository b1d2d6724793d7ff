"""The errors that reach a user as a short message rather than a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """The error for a misspelt name, with the nearest valid name and the list of all."""
    valid = list(valid)
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    hint = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(valid)}.")
