"""What the user has said of how to read the data: `data.layout`, `data.columns` and their like."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.config.user_photos import LATEST_READING, USER_DATA
from con2em_jax.data.sources.names import composed

LEVELS = ("site", "class", "group", "split", "_")
ROLES = ("path", "label", "site", "group", "split")


@dataclass(frozen=True)
class Options:
    """Says how to read a user's data. The defaults leave everything to be recognised."""

    reading: int = LATEST_READING  # the value of `data.reading`
    layout: tuple[str, ...] = ()  # one of `LEVELS` for each level of folders
    columns: Mapping[str, str] = field(default_factory=dict)  # by role, a name or a pattern; empty to do without
    corrections: str = ""  # a table of labels that replace those of the data
    given_split: bool = False  # whether the data's own split is kept
    spares_test: bool = False  # whether, if it is not, the data's own test images are still kept from training
    targets: frozenset[str] = frozenset()  # names that must be sites, whatever they look like
    has_group_pattern: bool = False  # whether the groups will come from the file names
    lone_site: str = "site"  # the name for the site of data that names none
    one_site: bool = False  # whether the top folders are known to be classes

    @classmethod
    def of(cls, data: ConfigDict) -> "Options":
        """Parses the `data.*` settings. Raises for one that makes no sense."""
        options = cls(
            reading=data.reading,
            layout=parse_layout(data.layout),
            columns=parse_columns(data.columns),
            corrections=data.corrections,
            given_split=data.given_split,
            spares_test=data.reading == LATEST_READING,
            targets=parse_targets(data.test_domains),
            has_group_pattern=bool(data.group_pattern),
        )
        if options.are_given and data.name not in USER_DATA:
            raise UserError(
                f"{data.name} has a layout and a split of its own. For --layout, --columns or data.given_split, set"
                " --config.data.name=folder."
            )
        return options

    @property
    def is_latest(self) -> bool:
        """Tells whether today's rules hold. A stored run keeps those that it began with, to find the same examples."""
        return self.reading == LATEST_READING

    @property
    def are_given(self) -> bool:
        """Tells whether the user has given a layout, columns, corrections or `data.given_split`."""
        return bool(self.layout or self.columns or self.corrections or self.given_split)


def parse_targets(text: str) -> frozenset[str]:
    """Splits `data.test_domains` at its commas. A name may hold commas, so the whole text counts as one too."""
    return frozenset(composed(name).strip() for name in [text, *text.split(",")] if name.strip())


def parse_layout(text: str) -> tuple[str, ...]:
    """Parses a `--layout` such as "site/class" into `LEVELS`."""
    synonyms = {"domain": "site", "label": "class"}
    words = [word.strip().casefold() for word in re.split(r"[/\\]", text) if word.strip()]
    if words[-1:] == ["image"]:
        words.pop()
    levels = tuple(synonyms.get(word, word) for word in words)
    for level in levels:
        if level not in LEVELS:
            raise unknown_name("level of --layout", level, LEVELS)
        if level != "_" and levels.count(level) > 1:
            raise UserError(f"--layout={text} names {level} twice. Write _ for a level to ignore.")
    return levels


def parse_columns(text: str) -> dict[str, str]:
    """Parses a `--columns` such as "path=id,label=dx" into the column of each role."""
    synonyms = {"domain": "site", "class": "label"}
    columns: dict[str, str] = {}
    for pair in re.split(r",(?=\s*\w+\s*=)", text) if text.strip() else []:  # a column's name may hold a comma
        word, equals, column = pair.partition("=")
        word = word.strip().casefold()
        role = synonyms.get(word, word)
        if not equals:
            raise UserError(f"--columns={text} is not ROLE=COLUMN. An example is --columns=path=image_id,label=dx.")
        if role not in ROLES:
            raise unknown_name("role in --columns", role, ROLES)
        if role in columns:
            raise UserError(f"--columns={text} names the {role} twice. Keep one.")
        columns[role] = composed(column.strip().removesuffix(","))
    return columns
