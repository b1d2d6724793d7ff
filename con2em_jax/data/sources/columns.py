"""Chooses the columns of a label file that hold the path, the label, the site, the group and the split."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.text import printable, some
from con2em_jax.data.sources.folders import is_image_name
from con2em_jax.data.sources.label_table import SEVERAL, LabelTable, Row
from con2em_jax.data.sources.names import folded
from con2em_jax.data.sources.options import ROLES

# For each role, the usual names as `_key` spells them. A name of an earlier tier wins over one of a later tier.
_USUAL = {
    "path": [
        "path",
        "file filename filepath fname relativepath relpath imagepath imagefile imagefilename imagefilepath imagename"
        " imgpath imgfile imgfilename imgname",
        "image img photo picture imageid imgid photoid isicid imageindex",
        "id idcode name",
    ],
    "label": [
        "label",
        "labels labelname class classname classlabel category categoryname species scientificname commonname diagnosis"
        " dx finding findinglabels target groundtruth",
        "labelid classid classindex categoryid speciesid",
    ],
    "site": [
        "domain",
        "site sitename hospital hospitalname center centre clinic institution location locationname",
        "domainid siteid hospitalid centerid centreid clinicid locationid",
    ],
    "group": [
        "group",
        "groups groupid patient patientid subject subjectid caseid lesionid slide slideid seqid sequenceid eventid"
        " burst burstid",
    ],
    "split": ["split", "subset partition"],
}
_TIERS = {role: [set(tier.split()) for tier in tiers] for role, tiers in _USUAL.items()}
_ROLE_OF = {name: role for role, tiers in _TIERS.items() for tier in tiers for name in tier}
# Published tables that names alone don't explain, by the columns that give them away.
_PUBLISHED = {
    ("lesion_id", "image_id", "dx", "dx_type", "dataset"): {"site": "dataset"},  # HAM10000
    ("patient", "node", "x_coord", "y_coord", "tumor", "center"): {  # Camelyon17, from WILDS
        "path": "patch_patient_{patient:03}_node_{node}_x_{x_coord}_y_{y_coord}.png",
        "label": "tumor",
        "group": "patient",
        "split": "",
    },
}
_NO_CLASS = "Unlabeled"  # a column of Roboflow's one-hot tables
_ROW = "its row"  # the column that `unstacked` adds
_MARKS = ("true", "x", "×", "✓", "✔", "☑")
_FIELD = re.compile(r"\{([^{}]*?)(?::0(\d))?\}")  # of a pattern: {column}, or {column:03} to pad with zeros


class Column(NamedTuple):
    """A column, or a combination of columns, that fills a role."""

    title: str
    of: Callable[[list[str]], str]  # a row's cells


def choose(
    table: LabelTable,
    named: Mapping[str, str],
    guess: Sequence[str],
    notes: list[str],
    needed: Sequence[str] = ("path", "label"),
) -> dict[str, Column]:
    """Returns the columns by role. Raises unless it finds those that are `needed`.

    `named` is the value of `--columns`, which wins. For the roles in `guess` any usual name will do, and the others
    take only their first, such as `group`. `notes` gains a sentence for each doubtful choice.
    """
    given = {**(_published(table) if guess else {}), **table.roles, **named}
    chosen = {role: _column(table, text) for role, text in given.items() if text}
    taken = {_key(text) for text in given.values()}
    is_complete_manifest = is_manifest(table) and "domain" in map(str.casefold, table.header)
    for role in ROLES:
        titles = [] if role in given else _candidates(table, role, taken, role in guess)
        if role == "group" and len(titles) > 1:
            titles = _widest_group(table, titles, notes)
        if len(titles) == 1:
            chosen[role] = _column(table, titles[0])
        elif titles and role in ("site", "group") and is_complete_manifest:
            notes.append(f"{_rivals(table, role, titles, named)} None is used.")
        elif titles and role != "split":
            raise UserError(_rivals(table, role, titles, named))

    if "label" not in chosen and named.get("label") != "" and (classes := _one_hot_columns(table, taken)):
        chosen["label"] = _one_hot(table, classes)
    if lacking := [role for role in needed if role not in chosen]:
        flag = _flag({**named, **dict.fromkeys(lacking, "COLUMN")})
        if not table.has_header:
            raise UserError(f"{table.name} has no header, and its columns count from 1. Name the label's with {flag}.")
        raise UserError(
            f"{table.name}: cannot tell which column is the {' or the '.join(lacking)}. Name it with {flag}."
            f" The columns are {printable(some([title for title in table.header if title], 20))}."
        )
    return {role: chosen[role] for role in ROLES if role in chosen}


def is_manifest(table: LabelTable) -> bool:
    """Tells whether the table has the columns `path` and `label`, which marks it as written for us."""
    return {"path", "label"} <= {title.casefold() for title in table.header}


def has_labels(table: LabelTable, named: Mapping[str, str]) -> bool:
    """Tells whether the table seems to name images and their labels, be it ambiguously."""
    given = {**_published(table), **table.roles, **named}

    def has(role: str) -> bool:
        return bool(
            _column(unstacked(table, named), given[role]) if given.get(role) else _candidates(table, role, set(), True)
        )

    with contextlib.suppress(UserError):
        if not table.has_header and not any(is_image_name(row.cells[0]) for row in itertools.islice(table.rows(), 1)):
            return False  # it may as well number the classes
        return has("path") and (has("label") or bool(_one_hot_columns(table, set())))
    return False


def likely_labels(table: LabelTable) -> set[str]:
    """Returns the first values of each column that may be the label, `folded`."""
    indices = [table.header.index(title) for title in _candidates(table, "label", set(), True)]
    return {folded(row.cells[index]) for row in itertools.islice(table.rows(), 100) for index in indices}


def count_roles(titles: Sequence[str], named: Mapping[str, str]) -> int:
    """Counts the roles that a header with these titles would fill."""
    roles = _ROLE_OF | {_key(title): role for role, text in named.items() for title in _titles_in(text)}
    return len({roles[key] for key in map(_key, titles) if key and key in roles})


def role_of(title: str) -> str:
    """Returns the role that a column of this name usually fills, or an empty string."""
    return _ROLE_OF.get(_key(title), "")


def path_titles(table: LabelTable) -> list[str]:
    """Returns the columns that may name the images."""
    return [table.roles["path"]] if table.roles.get("path") in table.header else _candidates(table, "path", set(), True)


def unstacked(table: LabelTable, named: Mapping[str, str]) -> LabelTable:
    """Gives each picture a row, where `--columns` names several to a row as path=left|right. A row is then a group."""
    if "|" not in named.get("path", "") or _indices(table, named["path"]):
        return table
    stacked = {text: [_column(table, title) for title in text.split("|")] for text in named.values() if "|" in text}
    if len({len(found) for found in stacked.values()}) > 1:
        raise UserError(f"{_flag(named)} must name as many columns for each picture as for the path. Correct it.")

    def rows() -> Iterator[Row]:
        for number, cells in table.rows():
            for chosen in zip(*stacked.values(), strict=True):
                if all(values := [column.of(cells) for column in chosen]):
                    yield Row(number, [*cells, *values, f"row {number}"])

    roles = {} if _candidates(table, "group", set(), True) else {"group": _ROW}
    return dataclasses.replace(table, header=[*table.header, *stacked, _ROW], rows=rows, roles={**table.roles, **roles})


def is_usual(title: str) -> bool:
    """Tells whether this is one of the usual names of a role's column."""
    return _key(title) in _ROLE_OF


def _key(title: str) -> str:
    """Returns a key that is equal for "File Name", "file_name" and "fileName"."""
    return re.sub(r"[\W_]", "", title.casefold())


def _titles_in(text: str) -> list[str]:
    return [text, *(title for title, _ in _FIELD.findall(text)), *text.split("|")]


def _published(table: LabelTable) -> Mapping[str, str]:
    return next((roles for marks, roles in _PUBLISHED.items() if set(marks) <= set(table.header)), {})


def _candidates(table: LabelTable, role: str, taken: set[str], guess: bool) -> list[str]:
    free = [title for title in table.header if title and _key(title) not in taken]
    first = _USUAL[role][0]
    if exact := [title for title in free if title.casefold() == first]:
        return exact[:1]
    if not guess:
        return []
    by_tier = [[title for title in free if _key(title) in tier] for tier in _TIERS[role]]
    if role == "path" and not any(by_tier[:2]):  # file names say more than a title such as "id"
        top = [row.cells for row in itertools.islice(table.rows(), 20)]
        with_names = {index for cells in top for index, cell in enumerate(cells) if is_image_name(cell)}
        by_tier.insert(2, [title for title in free if table.header.index(title) in with_names])
    return next(filter(None, by_tier), [])


def _widest_group(table: LabelTable, titles: list[str], notes: list[str]) -> list[str]:
    """Picks the column whose groups hold the others' whole, as a patient does her lesions. Keeps all if none does."""
    columns = [_column(table, title) for title in titles]
    combinations = {tuple(column.of(row.cells) for column in columns) for row in table.rows()}

    def holds(outer: int, inner: int) -> bool:
        pairs = {(groups[inner], groups[outer]) for groups in combinations if groups[inner]}
        return all(around for _, around in pairs) and len(pairs) == len(dict(pairs))

    for outer, title in enumerate(titles):
        if all(holds(outer, inner) for inner in range(len(titles))):
            notes.append(
                f"{' and '.join(titles)} could each be the group. {title} is taken, as it keeps the others whole."
                " --columns=group=COLUMN chooses another."
            )
            return [title]
    return titles


def _rivals(table: LabelTable, role: str, titles: Sequence[str], named: Mapping[str, str]) -> str:
    flags = " or ".join(_flag({**named, role: title}) for title in titles)
    if role == "path":
        flags += f", or read all with {_flag({'path': '|'.join(titles), 'label': '|'.join(['COLUMN'] * len(titles))})}"
    return printable(f"{table.name}: {' and '.join(map(repr, titles))} could each be the {role}. Choose with {flags}.")


def _flag(named: Mapping[str, str]) -> str:
    return "--columns=" + shlex.quote(",".join(f"{role}={text}" for role, text in named.items()))


def _column(table: LabelTable, text: str) -> Column:
    """Returns the column of this name, a {pattern} over several, or one-hot columns as cat+dog."""
    if not _indices(table, text):
        if _FIELD.search(text):
            return _pattern(table, text)
        if "+" in text:
            return _one_hot(table, [_index(table, title.strip()) for title in text.split("+")])
    index = _index(table, text)
    return Column(table.header[index], lambda cells: cells[index])


def _indices(table: LabelTable, title: str) -> list[int]:
    exact = [index for index, name in enumerate(table.header) if name.casefold() == title.casefold()]
    if exact or re.search(r"[{+]", title):
        return exact
    return [index for index, name in enumerate(table.header) if _key(name) and _key(name) == _key(title)]


def _index(table: LabelTable, title: str) -> int:
    found = _indices(table, title)
    if not found:
        raise unknown_name(f"column of {table.name}:", title, map(printable, filter(None, table.header)))
    if len(found) > 1:
        raise UserError(f"{table.name}: two columns are named {title.casefold()!r}. Rename or delete one.")
    return found[0]


def _pattern(table: LabelTable, text: str) -> Column:
    indices = {title: _index(table, title) for title, _ in _FIELD.findall(text)}

    def fill(cells: list[str]) -> str:
        if not all(cells[index] for index in indices.values()):
            return ""
        return _FIELD.sub(lambda field: cells[indices[field[1]]].zfill(int(field[2] or 0)), text)

    return Column(text, fill)


def _one_hot(table: LabelTable, classes: Sequence[int]) -> Column:
    """Makes one column of labels from a column of 0 and 1 for each class."""
    header = table.header

    def marked(cells: list[str]) -> str:
        if odd := [index for index in classes if _as_bit(cells[index]) is None]:
            raise UserError(f"{header[odd[0]]} holds {cells[odd[0]]!r}, and a one-hot column holds 0 or 1. Correct it.")
        return SEVERAL.join(header[index] for index in classes if _as_bit(cells[index]) and header[index] != _NO_CLASS)

    return Column(some([header[index] for index in classes], 20).replace(", ", "+"), marked)


def _one_hot_columns(table: LabelTable, taken: set[str]) -> list[int]:
    """Finds the columns that look like one-hot classes. Flags such as `smoker` don't exclude each other."""
    free = [index for index, name in enumerate(table.header) if name and not is_usual(name) and _key(name) not in taken]
    marks, odd = [], collections.Counter[int]()
    for row in table.rows():
        bits = {index: _as_bit(row.cells[index]) for index in free}
        odd.update(index for index, bit in bits.items() if bit is None)
        marks.append(frozenset(index for index, bit in bits.items() if bit))
    # A few odd cells are mistakes to report. Passing over their column would lose a class.
    binary = {index for index in free if odd[index] <= len(marks) / 4}
    marks = [marked & binary for marked in marks]
    labelled, single = sum(map(bool, marks)), sum(len(marked) == 1 for marked in marks)
    if len(frozenset().union(*marks)) < 2:
        return []
    if single < labelled and any(all(len(marked - {flag}) == 1 for marked in marks) for flag in binary):
        return []  # classes and a flag, but which is which is for the user to say
    has_other_columns = len(free) > len(binary) + 1  # one may be the path
    enough = 0.8 * len(marks) if has_other_columns else 0.5 * labelled
    return sorted(binary) if single > enough else []


@functools.lru_cache(maxsize=1024)
def _as_bit(cell: str) -> bool | None:
    """Returns None unless the cell is 0 or 1 in any spelling, a cross, or empty."""
    if cell.casefold() in ("", "false", *_MARKS):
        return cell.casefold() in _MARKS
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return bool(number) if number in (0, 1) else None
