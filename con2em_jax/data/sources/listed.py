"""Reads the one label file that a user has named."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from con2em_jax.base.errors import UserError
from con2em_jax.data.sources import columns, folders, label_files, masks
from con2em_jax.data.sources.accounting import Proposal, accepted
from con2em_jax.data.sources.examples import Account, Example
from con2em_jax.data.sources.finder import SIDE_FOLDERS, Finder
from con2em_jax.data.sources.folders import Files, Tree
from con2em_jax.data.sources.label_reader import LabelFileReader
from con2em_jax.data.sources.options import Options


def list_label_file(
    path: Path, options: Options, reader_type: type[LabelFileReader] = LabelFileReader
) -> tuple[list[Example], Account]:
    """Returns the examples that one label file lists, and an account of the rest."""
    if "class" in options.layout:
        raise UserError(
            f"{path} gives the labels, and --layout has a class too. Write _ in its place, or give the folder."
        )
    reader = _reader_of(path, options, reader_type)
    examples = reader.read()
    count_unlisted([reader.finder.shown(file) for file in _images_beside(examples)], examples, reader.account)
    if options.is_latest and not columns.is_manifest(reader.tables[0]):  # a manifest is the user's last word
        beside = Tree(path.parent, {}, {(file.name,): str(file) for file in sorted(path.parent.glob("[!.]*"))})
        others = [Path(beside.others[parts]) for parts in label_files.candidates(beside)]
        examples = accepted(Proposal(examples, reader.account, reader.tables), others, reader.finder, options).examples
    return examples, reader.account


def list_pictures(path: Path, options: Options) -> tuple[list[Example], Account]:
    """Returns the pictures that a label file lists, with or without labels. A model's own answers are no labels."""
    reader = _reader_of(path, options, LabelFileReader)
    examples = reader.pictures()
    if label_files.holds_answers(reader.tables[0]):
        examples = [example._replace(label="") for example in examples]
    return examples, reader.account


def _reader_of(path: Path, options: Options, reader_type: type[LabelFileReader]) -> LabelFileReader:
    tables = label_files.read(path, options.columns)
    if len(tables) > 1:  # a workbook's other sheets may be notes
        tables = [table for table in tables if columns.has_labels(table, options.columns)] or tables[:1]
    is_aside = path.parent.name.casefold() in SIDE_FOLDERS and not columns.is_manifest(tables[0])
    root, account = path.parent.parent if is_aside else path.parent, Account()

    def list_images() -> Files:
        found = folders.all_files(root, skip=lambda error: None)
        images = {parts: file for parts, file in found if folders.is_image_name(file)}
        return without_masks(images, account)[0] if options.is_latest else images

    return reader_type(tables, Finder(root, list_images, options), options, account)


def without_masks(images: Files, account: Account) -> tuple[Files, list[str]]:
    """Returns the images that are not surely masks, and the paths of those among them that may be."""
    sure, doubtful = masks.find(images)
    account.leave_out("masks", map("/".join, sure))
    left_out = set(sure)
    return {parts: file for parts, file in images.items() if parts not in left_out}, list(map("/".join, doubtful))


def count_unlisted(paths: Sequence[str], examples: Sequence[Example], account: Account) -> None:
    mentioned = {example.path for example in examples}
    for kind, cases in account.left_out.items():
        mentioned.update(case.rpartition(": ")[0] if kind == "several_labels" else case for case in cases)
    account.leave_out("unlisted", [path for path in paths if path not in mentioned])


def _images_beside(examples: Sequence[Example]) -> list[str]:
    """Lists the images in the folders of these examples. The label file's folder may hold a whole disk."""
    found: list[str] = []
    for folder in sorted({example.file.rpartition("/")[0] for example in examples}):
        with contextlib.suppress(OSError):
            inside = sorted(os.listdir(folder))  # noqa: PTH208
            found += [f"{folder}/{name}" for name in inside if folders.is_image_name(name) and name[0] != "."]
    return found
