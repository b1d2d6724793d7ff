"""Makes a collection of a user's examples: merges the spellings of each name, and settles the given split."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import some
from con2em_jax.data.sources import corrections, names, patients
from con2em_jax.data.sources.examples import Account, Collection, Example, of_files
from con2em_jax.data.sources.label_reader import without_lone_groups
from con2em_jax.data.sources.options import Options


def collect(examples: Sequence[Example], account: Account, options: Options) -> Collection:
    """Tidies and orders the examples that a reader found, and tells `account` what it did."""
    if options.corrections:
        examples = corrections.corrected(examples, options.corrections, account)
    examples = _with_merged_spellings(examples, account)
    is_said = options.has_group_pattern or "group" in (*options.layout, *options.columns)
    if options.is_latest and not (is_said or any(example.group for example in examples)):
        examples = without_lone_groups(patients.grouped(examples, account), account)
    examples = _with_settled_split(examples, options, account)
    return of_files(_without_lone_pictures(examples, options, account) if options.spares_test else examples, account)


def _without_lone_pictures(examples: list[Example], options: Options, account: Account) -> list[Example]:
    """A site of one picture can't be both learned from and validated on."""
    sizes = collections.Counter(example.site for example in examples if example.split != names.TEST)
    targets = set(map(names.folded, options.targets))
    lone = {site for site, size in sizes.items() if size == 1 and names.folded(site) not in targets}
    if lone == sizes.keys():
        return examples
    account.leave_out("lone_sites", (f"{example.site}: {example.path}" for example in examples if example.site in lone))
    return [example for example in examples if example.site not in lone]


def note_merged(noun: str, usual_spelling: Mapping[str, str], account: Account) -> None:
    """Tells `account` of each name that is replaced by another spelling."""
    if merged := [f"{name!r} as {usual!r}" for name, usual in usual_spelling.items() if name != usual]:
        account.notes.append(f"Spellings of one {noun} are merged: {some(merged)}.")


def _with_merged_spellings(examples: Sequence[Example], account: Account) -> list[Example]:
    """Gives each name one spelling. Were "Lagos" and "lagos" two sites, holding one out would leak it."""
    sites = names.commonest_spellings(example.site for example in examples)
    labels = _commonest_spacings(example.label for example in examples)
    groups = _commonest_spacings(example.group for example in examples)
    note_merged("class", labels, account)
    note_merged("site", sites, account)
    return [row._replace(site=sites[row.site], label=labels[row.label], group=groups[row.group]) for row in examples]


def _commonest_spacings(given: Iterable[str]) -> dict[str, str]:
    """Maps each name to its commonest spacing. Letter case is left for the checks to report."""
    commonest = names.commonest_spellings(given)
    return {name: name if name.casefold() == usual.casefold() else usual for name, usual in commonest.items()}


def _with_settled_split(examples: Sequence[Example], options: Options, account: Account) -> list[Example]:
    """Keeps the given split if the user asked for that. Otherwise keeps only the test images apart, or nothing."""
    kind_of = {example.split: names.split_within(example.split)[0] for example in examples}
    spares_test = options.spares_test and names.TEST in kind_of.values() and len(set(kind_of.values())) > 1
    if not options.given_split:
        _note_pooled_splits(kind_of, spares_test, account)
    if spares_test:
        examples = _without_test_sites(examples, kind_of, options, account)

    if options.given_split:
        _check_given_split(examples, kind_of)
        settled = {name: kind or names.TRAINING for name, kind in kind_of.items()}
    elif spares_test:
        settled = {name: names.TEST if kind == names.TEST else names.TRAINING for name, kind in kind_of.items()}
    else:
        settled = dict.fromkeys(kind_of, "")
    return [example._replace(split=settled[example.split]) for example in examples]


def _without_test_sites(
    examples: Sequence[Example], kind_of: Mapping[str, str], options: Options, account: Account
) -> list[Example]:
    """A site that has only test images can teach nothing, so it is left out unless it is the target."""
    sites, targets = {example.site for example in examples}, set(map(names.folded, options.targets))
    needed = {example.site for example in examples if kind_of[example.split] != names.TEST}
    needed |= {site for site in sites if names.folded(site) in targets}
    if left_out := sorted(sites - needed):
        account.notes.append(f"Sites of test images alone are left for `con2em eval --data`: {some(left_out)}.")
    return [example for example in examples if example.site in needed]


def _note_pooled_splits(kind_of: Mapping[str, str], spares_test: bool, account: Account) -> None:
    """Says what becomes of a split that is not kept. `kind_of` has each split's kind, by the data's name for it."""
    spared = sorted(name for name, kind in kind_of.items() if spares_test and kind == names.TEST)
    pooled = {name: kind for name, kind in kind_of.items() if name and name not in spared}
    if spared:
        account.notes.append(f"The images of {some(spared)} are kept for testing, and never trained on.")
    if len(set(pooled.values()) - {""}) > 1:
        account.notes.append(
            f"The splits {some(sorted(pooled))} are pooled. To keep them, add --config.data.given_split=true."
        )


def _check_given_split(examples: Sequence[Example], kind_of: Mapping[str, str]) -> None:
    for example in examples:
        if example.split and not kind_of[example.split]:
            raise UserError(
                f"The split of {example.path} is {example.split!r}, and data.given_split knows train, valid and test."
                " Rename it, or leave the setting out."
            )
    if not any(kind_of.values()):
        raise UserError(
            "data.given_split is set, but the data names no split. Name its level of folders or its column, as in"
            " --layout=split/class or --columns=split=NAME."
        )
