"""The hash by which a run knows its method's code, and its encoder's if that is the user's.

It follows what the code means: for a method of ours its declared revision, and for a user's file its syntax tree
without docstrings and imports, with those of the neighbours that it imports.

Format version 1 hashed the raw text of a method, of the files of ours that it imported, and of the encoder, end to end.
Such a hash can only be checked by making it again, so `methods_v1.zip` keeps our part of that text. It is never run.
"""

import ast
import functools
import hashlib
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from con2em_jax.config import neighbours
from con2em_jax.config.user_code import is_file

OF_TEXT = "text:"  # marks a hash of version 1 that has no form of today. It compares only with its own kind.
_IMPORT = re.compile(rb"^from con2em_jax\.(methods|con2em)\b\.?(\w*) import (\w+)", re.MULTILINE)


def meaning(file: str) -> Any:
    """The syntax trees of a Python file and its neighbours as plain lists, the same under every version of Python."""
    sources = neighbours.read(Path(file))
    tree = _plain(ast.parse(sources.content))
    if not sources.neighbours:
        return tree
    return [tree, {name: _neighbours_meaning(text) for name, text in sources.neighbours}, sources.aliases]


def code_hash(method: str, revision: int, backbone: str) -> str:
    parts = [meaning(method) if is_file(method) else [method, revision]]
    if is_file(backbone):
        parts.append(meaning(backbone))
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_hash(name: str) -> str | None:
    """That of a user's encoder or augmentation. None for a name that is no file."""
    return hashlib.sha256(json.dumps(meaning(name)).encode()).hexdigest() if is_file(name) else None


def is_same_code(stored: str, method: str, revision: int, backbone: str) -> bool:
    if stored.startswith(OF_TEXT):
        return (is_file(method) or revision == 1) and stored == OF_TEXT + _text_hash(method, backbone)
    return stored == code_hash(method, revision, backbone)


def from_version_1(stored: str, method: str, backbone: str) -> str:
    """Today's form of a stored hash. It opens none of the user's files."""
    if is_file(method) or is_file(backbone):
        return OF_TEXT + stored
    return _released_hashes(method).get(stored, OF_TEXT + stored)


def _neighbours_meaning(text: bytes) -> Any:
    try:
        return _plain(ast.parse(text))
    except (SyntaxError, ValueError):  # the import of it may never be reached
        return repr(text)


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return [_plain(child) for child in node if not _means_nothing(child)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _plain(value) for name, value in ast.iter_fields(node) if value}  # newer Pythons add empty ones
        return [type(node).__name__, fields]
    return node


def _means_nothing(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Import | ast.ImportFrom)


@functools.cache
def _released_hashes(method: str) -> dict[str, str]:
    return {_text_hash(method, ""): code_hash(method, 1, "")}


def _text_hash(method: str, backbone: str) -> str:
    with zipfile.ZipFile(Path(__file__).with_name("methods_v1.zip")) as archive:
        unread = {name: archive.read(name) for name in archive.namelist()}
    texts = [Path(method).read_bytes() if is_file(method) else unread.pop(f"methods/{method}.py", b"")]
    for text in texts:  # the list grows as it is read
        for package, module, imported in _IMPORT.findall(text):
            if (name := f"{package.decode()}/{(module or imported).decode()}.py") in unread:
                texts.append(unread.pop(name))
    if is_file(backbone):
        texts.append(Path(backbone).read_bytes())
    return hashlib.sha256(b"".join(text.replace(b"\r\n", b"\n") for text in texts)).hexdigest()
