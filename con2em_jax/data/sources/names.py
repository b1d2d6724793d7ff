"""What people mean by the names of their folders, sites and classes."""

import collections
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
TRAINING, VALIDATION, TEST = "training", "validation", "test"
_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAINING),
    **dict.fromkeys(["val", "valid", "validate", "validation", "crossval", "dev"], VALIDATION),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout"], TEST),
}
_FILLERS = {"data", "dataset", "files", "image", "images", "img", "imgs", "set", "split"}
_PLACEHOLDERS = {
    *("", "na", "nan", "null", "unknown", "unk", "unsure", "todo", "tbd", "missing", "unsorted", "unclassified"),
    *("unlabeled", "unlabelled", "notlabeled", "notlabelled", "nolabel", "untagged", "uncategorized", "undefined"),
}
_WORD = re.compile(r"[^\W_]+")


def composed(name: str) -> str:
    """Joins each accent to its letter, since macOS keeps them apart."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """Returns a key that is equal for names that differ only in letter case, spacing, or the width of letters."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def gathered(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    """Returns the items that have each key. Keys and items keep their order."""
    by_key: dict[Key, list[T]] = {}
    for item in items:
        by_key.setdefault(key(item), []).append(item)
    return by_key


def spellings(names: Iterable[str]) -> list[list[str]]:
    """Gathers names that differ only in letter case, commonest first. The sets are sorted by case-folded name."""
    by_key = gathered((name for name, _ in collections.Counter(names).most_common()), str.casefold)
    return [spelt for _, spelt in sorted(by_key.items())]


def commonest_spellings(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to the commonest of those that are `folded` alike."""
    counts = collections.Counter(names)
    commonest: dict[str, str] = {}
    for name, _ in counts.most_common():
        commonest.setdefault(folded(name), name)
    return {name: commonest[folded(name)] for name in counts}


def determines(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Tells whether each value of the first column always goes with the same value of the second."""
    return len(set(zip(first, second, strict=True))) == len(set(first))


def split_named(name: str) -> str:
    """Returns the split that `name` alone stands for, as "Valid" and "test_set" do, or else an empty string."""
    split, rest = split_within(name)
    return "" if rest else split


def split_within(name: str) -> tuple[str, str]:
    """Returns the split that a word of `name` stands for, and the rest: "oslo_train" gives ("training", "oslo")."""
    words = [word for word in _WORD.findall(name) if word.casefold() not in _FILLERS]
    for index, word in enumerate(words):
        bare = re.sub(r"(set|data|images)$", "", word.casefold())
        if split := _SPLITS.get(bare.rstrip("0123456789")):
            number = re.sub(r"\D", "", bare)
            return split, "_".join(filter(None, [*words[:index], number, *words[index + 1 :]]))
    return "", name


def group_in(path: str, pattern: str) -> str:
    """Returns the group that `data.group_pattern` finds: what its parentheses capture, or else all that it matches.

    A pattern with a slash is searched for in the whole path. An image that it doesn't match has no group.
    """
    match = pattern and re.search(pattern, path if "/" in pattern else path.rpartition("/")[2])
    return "/".join(filter(None, match.groups() or [match[0]])) if match else ""


def is_placeholder(name: str) -> bool:
    """Tells whether a class's name says that the label is not known."""
    return re.sub(r"[-\s_/#<>?.]", "", name.casefold()) in _PLACEHOLDERS
