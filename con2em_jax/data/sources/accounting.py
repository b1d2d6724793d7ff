"""The one check that every reading of a user's files must pass: it accounts for all that lies there.

A reader proposes examples. The proposal stands only if no table that names those pictures says otherwise, and no file
that may be a mask is among them. Otherwise the command stops, and shows the readings with the flag for each.
"""

import contextlib
import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from con2em_jax.base.errors import UserError, indented
from con2em_jax.base.text import printable, some
from con2em_jax.data.sources import columns, folders, label_files, names
from con2em_jax.data.sources.examples import Account, Example
from con2em_jax.data.sources.finder import Finder
from con2em_jax.data.sources.label_reader import NO_SITES, LabelFileReader
from con2em_jax.data.sources.label_table import LabelTable
from con2em_jax.data.sources.layout import few
from con2em_jax.data.sources.options import Options

_MOST_CLASSES = 100  # of a column that could be the label


class Proposal(NamedTuple):
    """One way to read the files."""

    examples: list[Example]
    account: Account
    tables: Sequence[LabelTable] = ()  # that gave the labels
    guessed_layout: str = ""  # the `--layout` that asks for it, if the folders' levels were guessed


def accepted(proposal: Proposal, others: Sequence[Path], finder: Finder, options: Options) -> Proposal:
    """Returns the proposal, with the sites and groups that the `others` among the label files add to it."""
    used, examples = {table.path for table in proposal.tables}, proposal.examples
    for table in _naming_the_pictures([path for path in others if path not in used], examples):
        if proposal.guessed_layout:
            _check_folders_against(table, proposal)
        if (joined := _joined(examples, table, finder, options, proposal.account)) != examples:
            examples = joined
            proposal.account.others -= folders.count_kinds([(table.path.name,)])
    return proposal._replace(examples=examples)


def refuse_doubtful_masks(doubtful: Sequence[str], proposal: Proposal) -> None:
    """Raises if guessed folders take these paths for pictures."""
    if doubtful and proposal.guessed_layout:
        choices = [f"--layout={proposal.guessed_layout}   they are pictures", "a folder named masks   they are masks"]
        raise UserError(
            f"{printable(some(doubtful, 2))} have a few flat levels, and the names and sizes of other pictures."
            f" Choose one:{indented(choices)}"
        )


def are_same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tells whether each image's two labels mostly have one name, or go one to one, as names and their numbers do."""
    agreeing = sum(names.folded(one) == names.folded(other) for one, other in zip(first, second, strict=True))
    return 2 * agreeing >= len(first) or (names.determines(first, second) and names.determines(second, first))


def _naming_the_pictures(paths: Sequence[Path], examples: Sequence[Example]) -> Iterator[LabelTable]:
    """Yields the tables that are about these pictures, with their column of paths settled.

    Together they name half of the pictures or more. Fewer are notes.
    """
    known, named, found = {_stem(example.path) for example in examples}, set[str](), []
    for table in label_files.tables_in(paths, {}):
        with contextlib.suppress(UserError):
            rows = [row.cells for row in table.rows()]
            hits = [known.intersection(_stem(cells[index]) for cells in rows) for index in range(len(table.header))]
            titles = [title for title in columns.path_titles(table) if hits[table.header.index(title)]]
            if titles:
                named |= hits[table.header.index(titles[0])]
                found.append(dataclasses.replace(table, roles={"path": titles[0], **table.roles}))
    if 2 * len(named) >= len(known):
        yield from found


def _stem(path: str) -> str:
    name = PurePosixPath(path.replace("\\", "/").casefold())
    return name.stem if folders.is_image_name(name.name) else name.name


def _check_folders_against(table: LabelTable, proposal: Proposal) -> None:
    """Raises if the table has columns that could be the label, and none says what the folders say."""
    rows, classes = [row.cells for row in table.rows()], {names.folded(example.label) for example in proposal.examples}
    by_stem = names.gathered(proposal.examples, lambda example: _stem(example.path))
    stems = [_stem(cells[table.header.index(table.roles["path"])]) for cells in rows]
    paired = [
        (cells, by_stem[stem][0].label)
        for cells, stem in zip(rows, stems, strict=True)
        if len(by_stem.get(stem, ())) == 1
    ]
    choices = []
    for index, title in enumerate(table.header):
        values = {cells[index] for cells in rows} - {""}
        if classes & {names.folded(name) for name in (title, *values)}:
            return
        if not 1 < len(values) <= min(len(rows) / 2, _MOST_CLASSES) or columns.role_of(title) not in ("", "label"):
            continue
        by_column, by_folder = [cells[index] for cells, _ in paired], [label for _, label in paired]
        if len(set(by_folder)) > 1 and are_same_classes(by_column, by_folder):
            return
        choices.append(f"--columns={shlex.quote(f'label={title}')}   classes {few(values)}")
    if choices:
        by_folders = (
            f"--layout={proposal.guessed_layout}   classes {few(example.label for example in proposal.examples)}"
        )
        raise UserError(
            f"{printable(table.name)} lists these pictures, and no column of it agrees with their folders."
            f" Choose the label:{indented(map(printable, [*choices[:20], by_folders]))}"
        )


def _joined(
    examples: list[Example], table: LabelTable, finder: Finder, options: Options, account: Account
) -> list[Example]:
    """Fills in the sites and the groups that the examples lack, unless the user has said where those are."""
    is_said = {*options.layout, *options.columns, *(["group"] if options.has_group_pattern else [])}
    lacking = {"site": all(example.site == options.lone_site for example in examples), "group": True}
    wanted = [
        role for role in lacking if lacking[role] and role not in is_said and role in map(columns.role_of, table.header)
    ]
    if not wanted:
        return examples
    unwanted = dict.fromkeys({"label", "split", *lacking} - {*wanted}, "")
    try:
        listed = {each.file: each for each in LabelFileReader([table], finder, Options(columns=unwanted)).pictures()}
    except UserError as error:
        cure = ",".join(f"{role}=" for role in wanted)
        raise UserError(
            f"{error}\nThat file names the pictures' {wanted[-1]}s. To do without, add --columns={cure}"
        ) from None

    for role in wanted:
        values = [getattr(listed.get(example.file, example), role) for example in examples]
        if role == "group":
            values = [example.group or value for example, value in zip(examples, values, strict=True)]
        elif not all(values) or options.lone_site in values:
            account.notes.append(f"{table.path.name} names the sites of only some pictures, so they are not used.")
            continue
        if values != [getattr(example, role) for example in examples]:
            account.notes = [note for note in account.notes if role == "group" or note != NO_SITES]
            account.notes.append(f"The {role}s are those of {table.path.name}.")
            examples = [example._replace(**{role: value}) for example, value in zip(examples, values, strict=True)]
    return examples
