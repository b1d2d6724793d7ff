"""`to_label.csv`: asking a person for labels, and reading them back.

A picture is known by the digest of its pixels, since every camera numbers its files alike. A row's path only serves to
find that digest.
"""

import contextlib
import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.text import path_cell, spreadsheet_safe
from con2em_jax.data.sources import label_files, names
from con2em_jax.inference.model import Model
from con2em_jax.sites.new_site import NewSite
from con2em_jax.storage import models
from con2em_jax.storage.models import Origin

REQUEST = "to_label.csv"
_NEW = "new:"  # before the name of a new class that looks like a slip of the keys
_FINGERPRINT = "fingerprint"
_PREFIX = "id-"  # before a digest, which a spreadsheet might otherwise take for a number


class _Row(NamedTuple):
    place: str  # the file and the row's number, for an error
    path: str
    label: str
    digest: str  # empty unless the row has its fingerprint
    others: Mapping[str, str]  # the remaining cells, by the title of their column


def request(paths: Sequence[str], digests: Sequence[str]) -> Iterator[list[str]]:
    """Yields the rows of `to_label.csv`, with an empty label for each picture."""
    yield ["path", "label", _FINGERPRINT]
    for path, digest in zip(paths, digests, strict=True):
        yield [path_cell(path), "", _PREFIX + digest]


def path_key(path: str) -> str:
    """Returns the form in which paths are compared, whichever system or spreadsheet wrote them."""
    return os.path.normpath(names.composed(path_cell(path)).replace("\\", "/"))


class LabelReader:
    """Reads tables of labels for a site.

    `asked` has the digests of the pictures that were asked for at this site, by their `path_key` at that time.
    `new_classes` are those that earlier labels brought.
    """

    def __init__(self, model: Model, site: NewSite, asked: Mapping[str, str], new_classes: Sequence[str] = ()) -> None:
        self._model, self._site, self._asked, self._digests = model, site, asked, set(site.digests)
        self._root = site.folder
        self._digest_at = dict(zip(map(path_key, site.paths), site.digests, strict=True))
        classes = [*model.classes, *new_classes]
        self._class_named = {names.folded(form(name)): name for form in (spreadsheet_safe, str) for name in classes}

    def read(self, sheet: Path) -> dict[str, str]:
        """Returns class names by digest, with "" for a picture that was passed over, or nothing if it has no label."""
        rows, found = list(_rows(sheet)), dict[str, str]()
        written_for = _written_for(sheet)
        for row in rows:
            if not self._is_label(row.label):
                if row.digest or sheet.match("to_label*"):  # another table may well have a model's answers beside
                    self._refuse_misplaced_label(row)
                if passed_over := row.digest or self._asked.get(path_key(row.path)):
                    found.setdefault(passed_over, "")
                continue
            name, digest = self._class_of(row.label, row.place), self._digest_in_site(row, sheet, written_for)
            if found.get(digest, "") not in ("", name):
                raise UserError(f"{row.place}: {row.path}, or a copy of it, has another label further up. Keep one.")
            found[digest] = name
        return found if any(found.values()) else {}

    def listed(self) -> dict[str, str]:
        """Returns the class names by digest that the site's own label file gives, if it came as one."""
        rows = zip(self._site.digests, self._site.labels, strict=True)
        return {digest: self._class_of(label, str(self._site.root)) for digest, label in rows if self._is_label(label)}

    def _is_label(self, cell: str) -> bool:
        return names.folded(cell) in self._class_named or not names.is_placeholder(cell)

    def _class_of(self, label: str, place: str) -> str:
        """A name that the model lacks is a new class, unless it looks like a known one mistyped, or like its number."""
        name = label.removeprefix(_NEW).strip()
        if (key := names.folded(name)) in self._class_named:
            return self._class_named[key]
        classes = list(dict.fromkeys(self._class_named.values()))
        alike = difflib.get_close_matches(key, self._class_named, 1, cutoff=0.7)
        alike += [known for known in self._class_named if known.startswith(key)]
        if not name or (name == label and (alike or not any(map(str.isalpha, name)))):
            error = unknown_name("class", name, classes)
            raise UserError(f"{place}: {error} If it is a new class, write {_NEW}{name}.")
        return self._class_named.setdefault(key, name)

    def _refuse_misplaced_label(self, row: _Row) -> None:
        for column, cell in row.others.items():
            if names.folded(cell) in self._class_named:
                raise UserError(
                    f"{row.place}: {cell!r} is in the column {column!r}, and `label` is empty. Move it into `label`."
                )

    def _digest_in_site(self, row: _Row, sheet: Path, written_for: Origin | None) -> str:
        digest = row.digest or self._look_up(row.path, sheet, written_for)
        if not digest:
            raise UserError(
                f"{row.place}: {row.path} is no readable image in {self._root}. Mend the path, or delete the row. If"
                " the site's folder has moved, write the paths relative to it, in a file of another name."
            )
        if digest not in self._digests:
            raise UserError(
                f"{row.place}: the picture that {row.path} stands for is not in {self._root}, by its content. Give this"
                " site's own labels, or delete the row."
            )
        key = path_key(str(self._root / row.path))
        if row.digest and digest not in (self._digest_at.get(key, digest), self._asked.get(key)):
            raise UserError(
                f"{row.place}: {row.path} and its fingerprint are different pictures. Empty the one that is wrong."
            )
        return digest

    def _look_up(self, typed: str, sheet: Path, written_for: Origin | None) -> str:
        """The digest of the picture that a path means, wherever that picture is. Empty if there is none."""
        # A table speaks of the pictures that it lies among, if there are any such.
        folders, asked = [*sheet.resolve().parents, self._root, *self._root.parents, Path.cwd()], self._asked
        if written_for and written_for.adapted:
            folders, asked = [root := Path(written_for.adapted["images"]), root.parent], written_for.adapted["asked"]
        elif not sheet.match("to_label*"):
            asked = {}  # in the user's table, a path means the file that is there now
        for folder in folders:
            key = path_key(str(folder / typed.replace("\\", "/")))
            if digest := asked.get(key) or self._digest_at.get(key):
                return digest
            if os.path.isfile(key):  # noqa: PTH113, which unlike Path's never raises
                with contextlib.suppress(UserError):
                    return self._model.load(key).digest
                break
        return self._asked.get(path_key(typed), "")


def _written_for(sheet: Path) -> Origin | None:
    """The origin of the model that asked for these labels, if the sheet still lies in its folder."""
    with contextlib.suppress(UserError):
        if sheet.match("to_label*") and (sheet.parent / models.INDEX).is_file():
            return Origin.read(sheet.parent)
    return None


def _rows(sheet: Path) -> Iterator[_Row]:
    for place, path, label, others in label_files.paths_and_labels(sheet):
        fingerprint = others.get(_FINGERPRINT, "")
        digest = fingerprint.removeprefix(_PREFIX) if fingerprint.startswith(_PREFIX) else ""
        yield _Row(place, path, label, digest, others)
