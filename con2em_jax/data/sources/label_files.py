"""Opens a label file of any format, and finds the label files in a folder."""

import collections
import contextlib
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from con2em_jax.base.errors import UserError, first_line
from con2em_jax.data.sources import annotators, camera_traps, columns, containers, folders, sheet
from con2em_jax.data.sources.folders import Parts, Tree
from con2em_jax.data.sources.label_table import LabelTable, of_records

MAX_BYTES, MAX_ROWS = 300 * 10**6, 2 * 10**6
_SHRINK = "List fewer images or columns, or use folders."
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_JSON, ".csv", ".ods", ".parquet", ".tsv", ".txt", ".xls", ".xlsm", ".xlsx", ".xml")
_MOST_IN_A_FOLDER = 50  # more are a file for each image, such as its boxes
_NO_LABELS = re.compile(r"submission|readme|licen[cs]e|^~\$", re.IGNORECASE)  # the last is Excel's lock
_ANSWERS = (
    ["path", "label", "probability"],
    ["path", "site", "group", "label", "predicted"],
    ["path", "site", "label", "suggested"],
)


def read(path: Path, named: Mapping[str, str]) -> list[LabelTable]:
    """Returns the file's table, or those of a workbook's sheets. `named` is the value of `--columns`."""
    if camera_traps.is_in_package(path):
        return [camera_traps.from_package(path.parent, lambda part: _read(part, {})[0])]
    return _read(path, named)


def paths_and_labels(path: Path) -> Iterator[tuple[str, str, str, dict[str, str]]]:
    """Yields each row of a table of `path` and `label`: where it is, those two cells, and the others by their title."""
    wanted = {"path": "path", "label": "label"}
    tables = read(path, wanted)
    # A workbook's other sheets may be notes.
    usable = [table for table in tables if columns.is_manifest(table) or (not table.has_header and table.header[1:])]
    if not usable:
        raise UserError(f"{tables[0].name} needs the columns `path` and `label`. Name them in its first row.")
    for table in usable:
        titles = [title.casefold() for title in table.header] if table.has_header else [*wanted, *table.header[2:]]
        first, second = map(titles.index, wanted)
        for number, cells in table.rows():
            others = {titles[i] or str(i + 1): cell for i, cell in enumerate(cells) if i not in (first, second)}
            yield f"{table.name}, row {number}", cells[first], cells[second], others


def is_named_as_one(name: str) -> bool:
    """Tells whether a file's name ends as a label file's does."""
    return name.lower().endswith(_SUFFIXES)


def candidates(tree: Tree) -> list[Parts]:
    """Returns the files that may be label files, by their names."""
    images = {(*parts[:-1], Path(parts[-1]).stem) for parts in tree.images}
    found = [
        parts
        for parts in tree.others
        if is_named_as_one(parts[-1])
        and not _NO_LABELS.search(parts[-1])
        and (*parts[:-1], Path(parts[-1]).stem) not in images
    ]
    counts = collections.Counter(parts[:-1] for parts in found)
    return [parts for parts in found if counts[parts[:-1]] <= _MOST_IN_A_FOLDER]


def tables_in(paths: Iterable[Path], named: Mapping[str, str]) -> Iterator[LabelTable]:
    """Yields the tables that these files hold, which may be anything. A model's answers must not pass for the truth."""
    for path in paths:
        if path.name == "media.csv" or not camera_traps.is_in_package(path):
            with contextlib.suppress(UserError):
                yield from (table for table in read(path, named) if not holds_answers(table))


def holds_answers(table: LabelTable) -> bool:
    """Tells whether `predict` or `fit` wrote this table of a model's answers."""
    return any(list(table.header[: len(start)]) == start for start in _ANSWERS)


def _read(path: Path, named: Mapping[str, str]) -> list[LabelTable]:
    content = _load(path)
    if content.startswith(b"PAR1"):
        return [_parquet(path, content)]
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return sheet.from_workbook(path, content, named)
    if path.suffix.lower() == ".xml" or content.startswith(b"<?xml"):
        return [annotators.from_cvat(path, content)]

    # A byte-order mark decides, then these two in turn. A statistical guess goes wrong on a few accents.
    decoded = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    is_sound = encoding.startswith(("utf-", "windows-1252")) and not decoded.contains_replacement_characters
    if text and (not is_sound or text.count("\0", 0, 200) >= 8):  # UTF-16 without its mark is full of zeros
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    if path.suffix.lower() in _JSON:
        table = _json(path, text)
    else:
        _check_rows(path, max(text.count("\n"), text.count("\r")))
        table = sheet.from_text(path, text, named)
    return [dataclasses.replace(table, is_unicode=encoding != "windows-1252")]


def _load(path: Path) -> bytes:
    try:
        if not path.is_file():  # reading a pipe would hang
            raise UserError(f"{path} is not a file. Give a folder of images, or a label file that lists them.")
        containers.refuse_what_is_no_table(path)
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(f"{path} has {size / 1e6:.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB. {_SHRINK}")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _check_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise UserError(f"{path} has {count:,} rows, and the limit is {MAX_ROWS:,}. {_SHRINK}")


def _parquet(path: Path, content: bytes) -> LabelTable:
    from pyarrow import parquet  # slow to import, and few need it

    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        _check_rows(path, file.metadata.num_rows)
        records = file.read().to_pylist()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Fetch or write it again.") from error
    if records and any(isinstance(cell, dict) and cell.get("bytes") for cell in records[0].values()):
        raise UserError(f"{path} holds the pictures themselves. Save them as files, and list their paths.")
    return of_records(path, records)


def _json(path: Path, text: str) -> LabelTable:
    """Reads JSON lines, a list of records, an object of labels by path, or COCO's format."""
    values: list[Any] = []
    decoder, token, end = json.JSONDecoder(), re.compile(r"\S"), 0
    try:
        while start := token.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}. Mend it there.") from error

    whole = values[0] if len(values) == 1 else values
    if isinstance(whole, dict) and isinstance(whole.get("images"), list) and "annotations" in whole:
        return camera_traps.from_coco(path, whole)
    if isinstance(whole, dict) and whole and all(map(folders.is_image_name, whole)):
        by_file = {file: value if isinstance(value, dict) else {"label": value} for file, value in whole.items()}
        whole = [{"file": file, **record} for file, record in by_file.items()]
    records = whole if isinstance(whole, list) else [whole]
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f'{path} lists no images. It needs a record for each, as {{"path": "1.jpg", "label": "cat"}}.')
    if annotators.is_label_studio(records):
        return annotators.from_label_studio(path, records)
    return of_records(path, records)
