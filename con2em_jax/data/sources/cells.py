"""What a cell's text means, where a program has written a list, a float or a missing value into it."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from con2em_jax.data.sources.label_table import SEVERAL, as_text

_MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}  # as R, pandas, Excel and SQL write it
_NAMES_CLASSES = re.compile(r"labels?$|choices$|taxonomy$|class$|category$")  # a key beside those of a box
_LONGEST = 10_000  # of the texts that are parsed


def meant(cell: str, role: str, is_manifest: bool) -> str:
    """Returns a label, site or group, with `SEVERAL` between the values of a list. A manifest may name a class NA."""
    values = cell.split(SEVERAL)
    if role == "label" and cell.startswith(("[", "{")) and len(cell) < _LONGEST:
        for parse in (ast.literal_eval, json.loads):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                values = list(_leaves(parse(cell)))
    kept = (value for value in values if value not in _MISSING or (is_manifest and role != "group"))
    # The apostrophe is the one that keeps a spreadsheet from running a name.
    return SEVERAL.join(dict.fromkeys(re.sub(r"^'(?=[=+@-])|^(-?\d+)\.0+$", r"\1", value) for value in kept if value))


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        telling = [key for key in value if _NAMES_CLASSES.search(str(key).casefold())]
        for key in telling or value:
            if not isinstance(value[key], bool):
                yield from _leaves(value[key])
            elif value[key]:  # a ticked box
                yield as_text(key)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _leaves(item)
    else:
        yield as_text(value)
