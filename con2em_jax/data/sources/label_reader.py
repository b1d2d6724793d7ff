"""Turns the rows of label files into examples."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted, printable, some
from con2em_jax.data.sources import cells, columns, layout, names
from con2em_jax.data.sources.columns import Column
from con2em_jax.data.sources.examples import Account, Example
from con2em_jax.data.sources.finder import Finder
from con2em_jax.data.sources.folders import Parts
from con2em_jax.data.sources.label_table import SEVERAL, LabelTable
from con2em_jax.data.sources.options import ROLES, Options
from con2em_jax.data.sources.split_folders import without_splits
from con2em_jax.runtime import console

NO_SITES = "No column names the sites. If there are several, add --columns=site=COLUMN or --layout=site."


class _Listed(NamedTuple):
    """An image as a row lists it. It may have no label or several, and it has no site unless a column gives one."""

    example: Example
    table: LabelTable
    row: int


@dataclass
class LabelFileReader:
    """Reads the tables of one data set, and tells its `account` of all that it leaves out or takes for granted."""

    tables: Sequence[LabelTable]
    finder: Finder
    options: Options
    account: Account = field(default_factory=Account)

    def read(self) -> list[Example]:
        """Returns an example for each image that is there and has exactly one label."""
        by_file, titles = self._listed(needed=("path", "label"))
        files = some(list(dict.fromkeys(self.finder.shown(str(table.path)) for table in self.tables)), 3)
        self.account.source = f"{files} ({', '.join(f'{role}={title}' for role, title in titles.items())})"
        labelled = self._with_one_label(list(by_file.values()))
        if not labelled:
            has_rows = by_file or self.account.left_out
            cause = "no image is there and has exactly one label" if has_rows else "it lists no images"
            raise UserError(
                f"{self.tables[0].name}: {cause}. Add a row for each image beneath the header, or see --columns."
            )
        examples = self._completed_by_folders(labelled)
        is_site_guessed = "site" in titles.keys() - self.options.columns.keys()
        if self.options.is_latest and is_site_guessed and not columns.is_manifest(self.tables[0]):
            _refuse_a_site_for_each_picture(examples, titles["site"], self.tables[0])
        are_groups_guessed = titles.get("group", "group").casefold() != "group" and "group" not in self.options.columns
        return without_lone_groups(examples, self.account) if are_groups_guessed else examples

    def pictures(self) -> list[Example]:
        """Returns an example for each image that is there. Its label is empty unless it has exactly one."""
        rows = list(self._listed(needed=("path",))[0].values())
        labelled = {row.example.file for row in self._with_one_label(rows)}
        examples = []
        for example, _, _ in rows:
            group = layout.levels_of(tuple(example.path.split("/")), self.options.layout).get("group", example.group)
            examples.append(example._replace(label=example.label if example.file in labelled else "", group=group))
        return examples

    def _listed(self, needed: Sequence[str]) -> tuple[dict[str, _Listed], dict[str, str]]:
        """Returns what the rows say of each file, and the title of each role's column."""
        by_file: dict[str, _Listed] = {}
        titles: dict[str, str] = {}
        for stacked in self.tables:
            table = columns.unstacked(stacked, self.options.columns)
            if not table.is_unicode:
                self.account.notes.append(
                    f"{table.path.name} is not in UTF-8, and is read as Windows-1252."
                    " If names look wrong, save it as CSV UTF-8."
                )
            chosen = columns.choose(table, self.options.columns, self.guessed_roles(table), self.account.notes, needed)
            titles = {role: column.title for role, column in chosen.items()} | titles
            for listed in self._rows(table, chosen, needs_label="label" in needed):
                file = listed.example.file
                by_file[file] = self._merged(by_file[file], listed) if file in by_file else listed
        return by_file, titles

    def guessed_roles(self, table: LabelTable) -> list[str]:
        """Returns the roles whose columns may be guessed: those that the user has not given in another way."""
        settled = {*self.options.layout, "group"} if self.options.has_group_pattern else set(self.options.layout)
        return [role for role in ROLES if role not in settled]

    def joined_labels(self, labels: set[str]) -> set[str]:
        """Returns the labels that join several others, as "cat|dog" does.

        A comma or a space may be part of one name, so between those each part must be a label by itself.
        """
        known = set(map(names.folded, labels))

        def are_known(label: str, marks: str) -> list[bool]:
            found = [names.folded(part) in known for part in re.split(marks, label) if part]
            return found if len(found) > 1 else [False]

        weak_marks = [",", r"(?:[\s,/+&]|\band\b)+"] if self.options.is_latest else [","]
        return {
            label
            for label in labels
            if any(are_known(label, "[|;]")) or any(all(are_known(label, marks)) for marks in weak_marks)
        }

    def note_no_sites(self) -> None:
        """Says how to name the sites, of which none was found."""
        self.account.notes.append(NO_SITES)

    def _rows(self, table: LabelTable, chosen: Mapping[str, Column], needs_label: bool) -> Iterator[_Listed]:
        """A manifest is the user's work, so a gap in it is a mistake. A published table may list absent files."""
        is_strict, folder = needs_label and columns.is_manifest(table), str(table.path.parent)
        missing: list[tuple[int, str]] = []  # each row's number and path
        meant = functools.cache(functools.partial(cells.meant, is_manifest=columns.is_manifest(table)))
        found_any, split_in_name = False, _split_in_name(table)
        for number, row in console.progress(table.rows(), f"Reading {table.path.name}", unit="row"):
            where = f"{table.name}, row {number}"
            typed, label, site, group, split = _values_by_role(row, chosen, where)
            if self.options.is_latest:
                label, site, group = meant(label, "label"), meant(site, "site"), meant(group, "group")
            split = split or split_in_name
            if not typed and not label:  # a note in another column
                continue
            if not typed:
                raise UserError(f"{where}: the path is empty. Fill it in, or delete the row.")
            files = self.finder.as_typed(typed, folder) or self.finder.by_name(typed, folder, [site, split, label])
            if len(files) > 1:
                raise UserError(
                    f"{where}: {typed} could be {' or '.join(map(self.finder.shown, files[:3]))}. Spell it exactly, or"
                    f" give its folder and suffix in a pattern, as in"
                    f" --columns='path=FOLDER/{{{chosen['path'].title}}}.jpg'."
                )
            found_any = found_any or bool(files)
            if not files and not label and needs_label:
                self.account.leave_out("unlabelled", [typed])
            elif not files:
                missing.append((number, typed))
            elif needs_label and label and "site" in chosen and not site:
                if is_strict:
                    title = chosen["site"].title.casefold()
                    raise UserError(f"{where}: the {title} is empty. Fill it in, or delete the row.")
                self.account.leave_out("no_site", [self.finder.shown(files[0])])
            else:
                example = Example(self.finder.shown(files[0]), site, label, group, split, source=files[0])
                yield _Listed(example, table, number)

        garbled = [] if table.is_unicode else [(number, typed) for number, typed in missing if not typed.isascii()]
        if garbled:
            raise _no_file(table, garbled[0], len(missing), "If that name looks wrong, save the file as CSV UTF-8")
        if missing and not found_any and (is_strict or len(self.tables) == 1):
            cure = "Put the file beside the images, or name the column of their paths with --columns=path=COLUMN"
            raise _no_file(table, missing[0], len(missing), cure)
        if missing and is_strict:
            raise _no_file(table, missing[0], len(missing), "Correct the path, or delete the row")
        self.account.leave_out("missing_files", (typed for _, typed in missing))

    def _merged(self, first: _Listed, again: _Listed) -> _Listed:
        """Returns what two rows for one file say together."""
        old, new = first.example, again.example
        if first.table is not again.table:
            raise UserError(
                f"Both {first.table.name} and {again.table.name} list {printable(old.path)}. Give the one label file"
                " that you mean, or remove the image from one."
            )
        if not new.label or not old.label:
            return first if old.label else again
        for role in ("site", "group"):
            if names.folded(getattr(old, role)) != names.folded(getattr(new, role)):
                raise UserError(
                    f"{first.table.name}, rows {first.row} and {again.row}: {printable(old.path)} is listed twice, with"
                    f" another {role}. Keep one of the rows."
                )
        if names.folded(new.label) in map(names.folded, old.label.split(SEVERAL)):
            self.account.leave_out("repeats", [old.path])
            return first
        return first._replace(example=old._replace(label=old.label + SEVERAL + new.label))

    def _with_one_label(self, rows: Sequence[_Listed]) -> list[_Listed]:
        examples = [row.example for row in rows]
        labels = {example.label for example in examples}
        several = {label for label in labels if SEVERAL in label} | self.joined_labels(labels)
        self.account.leave_out("unlabelled", (example.path for example in examples if not example.label))
        for example in examples:
            if example.label in several:
                self.account.leave_out("several_labels", [f"{example.path}: {example.label.replace(SEVERAL, ', ')}"])
        return [row for row in rows if row.example.label and row.example.label not in several]

    def _completed_by_folders(self, rows: Sequence[_Listed]) -> list[Example]:
        """Fills in what the columns left open: from `--layout`, or from where the images and their label files lie."""
        options, paths = self.options, [tuple(row.example.path.split("/")) for row in rows]
        unsplit = without_splits(parts[:-1] for parts in paths)
        sites = [row.example.site for row in rows]
        if "site" not in options.layout and not any(sites):
            sites = self._guessed_sites(rows, [unsplit[parts[:-1]].levels for parts in paths])

        examples = []
        for (example, _, _), parts, site in zip(rows, paths, sites, strict=True):
            level = layout.levels_of(parts, options.layout)
            site, group = level.get("site", site), level.get("group", example.group)
            split = level.get("split") or example.split or unsplit[parts[:-1]].split
            if site:
                examples.append(example._replace(site=site, group=group, split=split))
            else:
                self.account.leave_out("no_site", [example.path])
        if not examples:
            raise UserError(f"No image lies as deep as the site of --layout={'/'.join(options.layout)}. Correct it.")
        return examples

    def _guessed_sites(self, rows: Sequence[_Listed], levels: Sequence[Parts]) -> list[str]:
        """Returns each image's site, where neither a column nor `--layout` gives one."""
        options = self.options
        if not (options.layout or "site" in options.columns or options.one_site):
            if sites := _site_folders(rows, levels):
                self.account.source += ", with folders as sites"
                return sites
            self.note_no_sites()
        return [options.lone_site] * len(rows)


def without_lone_groups(examples: list[Example], account: Account) -> list[Example]:
    """Dissolves the group of a site that has only one. It can't be split, and nobody asked for it."""
    at_site = names.gathered(examples, lambda example: names.folded(example.site))
    grouped_sites = {example.site for example in examples if example.group}
    lone = {site for site in grouped_sites if len({example.group for example in at_site[names.folded(site)]}) == 1}
    if lone:
        account.notes.append(
            f"These sites have only one group each, so their images are split singly: {some(sorted(lone))}."
        )
    return [example._replace(group="") if example.site in lone else example for example in examples]


def _refuse_a_site_for_each_picture(examples: Sequence[Example], title: str, table: LabelTable) -> None:
    count = len({example.site for example in examples})
    if count > max(0.8 * len(examples), 5):
        raise UserError(
            f"{table.name}: {title!r} has {count:,} values for {len(examples):,} pictures, so it is hardly the site."
            f" Name that with --columns=site=COLUMN, or none with --columns=site=. The columns are"
            f" {printable(some(table.header, 20))}."
        )


def _values_by_role(row: list[str], chosen: Mapping[str, Column], where: str) -> list[str]:
    """Returns a row's value for each of `ROLES`. It is empty for a role without a column."""
    try:
        return [_checked(chosen[role].of(row), role) if role in chosen else "" for role in ROLES]
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _checked(cell: str, role: str) -> str:
    if "\0" in cell:
        raise UserError(f"the {role} holds a NUL character. Type the cell again.")
    if "\n" in cell or "\r" in cell:
        raise UserError(f"the {role} holds a line break. Remove it.")
    if role == "path":
        return cell
    # A no-break space looks like any other, and would make a second class. In a path it may be meant.
    values = list(dict.fromkeys(re.sub(r"\s", " ", value) for value in cell.split(SEVERAL)))
    return (SEVERAL if role == "label" else ", ").join(values)


def _no_file(table: LabelTable, row: tuple[int, str], num_missing: int, cure: str) -> UserError:
    number, typed = row
    more = f", nor for {counted(num_missing - 1, 'more row')}" if num_missing > 1 else ""
    return UserError(
        f"{table.name}, row {number}: there is no file {typed!r}{more}. Relative paths start at {table.path.parent}."
        f" {cure}."
    )


def _split_in_name(table: LabelTable) -> str:
    name = table.sheet or table.path.stem
    return name if names.split_within(name)[0] else ""


def _site_folders(rows: Sequence[_Listed], levels: Sequence[Parts]) -> list[str]:
    """Returns each image's first folder that not all share, if those are sites. Otherwise returns nothing.

    They are sites if each has its own label files, or in a list such as DomainNet's, if they hold class folders.
    """
    depth, shallowest = 0, min(map(len, levels))
    while depth < shallowest and len({folders[depth] for folders in levels}) == 1:
        depth += 1
    if depth == shallowest:
        return []
    sites = [folders[depth] for folders in levels]
    labels = [names.folded(row.example.label) for row in rows]
    if names.determines(labels, sites):  # no two sites would share a class
        return []
    if names.determines([row.table.path.parent for row in rows], sites):
        return sites
    if depth + 1 < shallowest and not any(row.table.has_header for row in rows):
        class_folders = [names.folded(folders[depth + 1]) for folders in levels]
        if names.determines(class_folders, labels) and names.determines(labels, class_folders):
            return sites
    return []
