"""From images with the names that folders or label files give them, to a collection."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import some
from con2em_jax.data.sources import names
from con2em_jax.data.sources.collection import SPLIT_MARK, Account, Collection, Item, Packed, of_files, spellings
from con2em_jax.data.sources.options import Options


class Entry(NamedTuple):
    path: str  # as messages name it
    file: str
    label: str
    site: str
    group: str = ""
    split: str = ""  # as the data spells it
    packed: Packed | None = None  # if the file holds other images too


def collect(entries: Sequence[Entry], account: Account, options: Options) -> Collection:
    """Makes one name of its several spellings. Were "Lagos" and "lagos" two sites, holding one out would leak it."""
    if options.reading == 1:
        spelt = spellings(entry.site for entry in entries)
        sites = {name: own[0] for own in spelt.values() for name in own}
    else:
        sites = names.commonest_spellings(entry.site for entry in entries)
        labels = _respaced(entry.label for entry in entries)
        groups = _respaced(entry.group for entry in entries)
        _note_merged("class", labels, account)
        entries = [entry._replace(label=labels[entry.label], group=groups[entry.group]) for entry in entries]
    _note_merged("site", sites, account)

    splits = {entry.split: _split_of(entry.split) for entry in entries}
    kinds = set(splits.values())
    spares_test = options.spares_test and names.TEST in kinds and len(kinds) > 1
    if not options.given_split:
        _note_splits(splits, spares_test, account)
    if spares_test:
        entries = _without_test_sites(entries, sites, splits, options, account)
    found: dict[str, list[Item]] = {}
    for entry in entries:
        group = entry.group
        if options.given_split:
            group = _checked_split(entry, splits[entry.split]) + SPLIT_MARK + group
        elif spares_test:
            group = (names.TEST if splits[entry.split] == names.TEST else names.TRAINING) + SPLIT_MARK + group
        found.setdefault(sites[entry.site], []).append(Item(entry.path, entry.label, entry.packed or entry.file, group))
    if options.given_split and not any(splits.values()):
        raise UserError(
            "data.given_split is set, but the data names no split. Name its level of folders or its column, as in"
            " --layout=split/class or --columns=split=NAME."
        )
    return of_files(found, account)


def _without_test_sites(
    entries: Sequence[Entry], sites: Mapping[str, str], splits: Mapping[str, str], options: Options, account: Account
) -> list[Entry]:
    """A site that has only test images can teach nothing, so it is left out unless it is the target."""
    needed = {sites[entry.site] for entry in entries if splits[entry.split] != names.TEST}
    needed |= {site for site in sites.values() if names.folded(site) in map(names.folded, options.targets)}
    if left_out := sorted(set(sites.values()) - needed):
        account.notes.append(f"Sites of test images alone are left for `con2em eval --data`: {some(left_out)}.")
    return [entry for entry in entries if sites[entry.site] in needed]


def _note_splits(splits: Mapping[str, str], spares_test: bool, account: Account) -> None:
    """Says what becomes of a split that is not kept. `splits` has the kind of each, by the data's name for it."""
    spared = sorted(name for name, kind in splits.items() if spares_test and kind == names.TEST)
    pooled = {name: kind for name, kind in splits.items() if name and name not in spared}
    if spared:
        account.notes.append(f"The images of {some(spared)} are kept for testing, and never trained on.")
    if len(set(pooled.values()) - {""}) > 1:
        account.notes.append(
            f"The splits {some(sorted(pooled))} are pooled. To keep them, add --config.data.given_split=true."
        )


def _respaced(given: Iterable[str]) -> dict[str, str]:
    """For each name, the commonest spacing of it. Letter case is left to the prepared copy, which reports it."""
    commonest = names.commonest_spellings(given)
    return {name: name if name.casefold() == usual.casefold() else usual for name, usual in commonest.items()}


def _note_merged(noun: str, spelt: dict[str, str], account: Account) -> None:
    if merged := [f"{name!r} as {usual!r}" for name, usual in spelt.items() if name != usual]:
        account.notes.append(f"Spellings of one {noun} are merged: {some(merged)}.")


def _split_of(name: str) -> str:
    return names.split_within(name)[0]


def _checked_split(entry: Entry, split: str) -> str:
    if entry.split and not split:
        raise UserError(
            f"The split of {entry.path} is {entry.split!r}, and data.given_split knows train, valid and test."
            " Rename it, or leave the setting out."
        )
    return split or names.TRAINING
