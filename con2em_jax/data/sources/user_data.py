"""Reads a user's folder or label file. Where it could mean two things, the user is asked to choose."""

from collections.abc import Sequence
from pathlib import Path

from con2em_jax.base.errors import UserError, indented
from con2em_jax.base.text import printable, some
from con2em_jax.data.sources import camera_traps, columns, folders, label_files, layout, names, tfds_folder
from con2em_jax.data.sources.accounting import Proposal, accepted, are_same_classes, refuse_doubtful_masks
from con2em_jax.data.sources.collecting import collect
from con2em_jax.data.sources.examples import Account, Collection
from con2em_jax.data.sources.finder import Finder
from con2em_jax.data.sources.folders import Parts, Tree
from con2em_jax.data.sources.label_reader import LabelFileReader
from con2em_jax.data.sources.label_table import LabelTable
from con2em_jax.data.sources.layout import FolderLayout
from con2em_jax.data.sources.listed import count_unlisted, list_label_file, without_masks
from con2em_jax.data.sources.options import Options


def read(path: Path, options: Options, known_classes: Sequence[str] = ()) -> Collection:
    """Reads a label file, a tfds data set or a folder. Folders named after `known_classes` are taken for classes."""
    if path.is_file():
        return collect(*list_label_file(path, options), options)
    if prepared := tfds_folder.find(path):
        return collect(*tfds_folder.list_records(prepared, options), options)

    tree = folders.list_tree(path, folders.IMAGE_SUFFIXES, finds_dicom=options.is_latest)
    if not options.is_latest:
        return collect(*_propose(tree, options, known_classes)[:2], options)
    pictures, doubtful_masks = without_masks(tree.images, of_masks := Account())
    tree = tree._replace(images=pictures)
    proposal = _propose(tree, options, known_classes)
    refuse_doubtful_masks(doubtful_masks, proposal)
    examples, account, *_ = accepted(proposal, _label_files(tree), Finder(path, lambda: pictures, options), options)
    account.left_out |= of_masks.left_out
    return collect(examples, account, options)


def _label_files(tree: Tree) -> list[Path]:
    return [Path(tree.others[parts]) for parts in label_files.candidates(tree)]


def _propose(tree: Tree, options: Options, known_classes: Sequence[str]) -> Proposal:
    """Takes the classes from the folders or from the label files among them, whichever the evidence favours."""
    if not tree.images:
        others = f" It has {folders.name_kinds(folders.count_kinds(tree.others))}." if tree.others else ""
        raise UserError(
            f"Found no images beneath {tree.root}.{others} Give a folder of site/class/image, or a label file."
        )
    if "class" in options.layout:
        if any(options.columns.values()):
            raise UserError(
                "--layout names the class folders, and --columns a label file's columns. Use one of the two."
            )
        return _from_folders(tree, layout.as_named(tree.images, options.layout, options.lone_site))

    found = label_files.tables_in(_label_files(tree), options.columns)
    tables = [table for table in found if columns.has_labels(table, options.columns)]
    if options.layout or (options.columns and (tables or any(options.columns.values()))):
        return _from_tables(tree, tables, options) if tables else _from_likeliest_file(tree, options)

    guess = layout.guess(tree.images, options)
    if guess.classes & set(map(names.folded, known_classes)):
        return _from_folders(tree, guess)
    if guess.examples and not guess.doubt:
        return _in_place_of_folders(tree, guess, tables, options) or _from_folders(tree, guess)._replace(
            guessed_layout=_as_flag(tree, guess)
        )
    if tables:
        return _from_tables(tree, tables, options)
    if options.targets & guess.sites:
        return _from_folders(tree, guess)
    if guess.doubt:
        raise UserError(f"{layout.refusal(tree, guess.doubt)}{_name_unused_files(tree)}")
    return _from_likeliest_file(tree, options)


def _from_tables(tree: Tree, tables: Sequence[LabelTable], options: Options) -> Proposal:
    reader = LabelFileReader(tables, Finder(tree.root, lambda: tree.images, options), options)
    examples, account = reader.read(), reader.account
    used = {str(table.path) for table in tables}
    used |= {file for file in tree.others.values() if camera_traps.is_in_package(Path(file))}
    unused = {parts: file for parts, file in tree.others.items() if file not in used}
    count_unlisted(["/".join(parts) for parts in tree.images], examples, account)
    _count_others(tree._replace(others=unused), account)
    return Proposal(examples, account, tables)


def _from_folders(tree: Tree, found: FolderLayout) -> Proposal:
    if not found.examples:
        deepest = max(tree.images, key=len)
        raise UserError(
            f"No image lies as deep as --layout={found.levels} says. The deepest is {printable('/'.join(deepest))}."
        )
    account, kept = Account(f"the folders {found.levels}"), {example.file for example in found.examples}
    account.leave_out("no_class", ("/".join(parts) for parts, file in tree.images.items() if file not in kept))
    _count_others(tree, account)
    if unused := _name_unused_files(tree):
        account.notes.append(unused.strip())
    return Proposal(found.examples, account)


def _in_place_of_folders(
    tree: Tree, guess: FolderLayout, tables: Sequence[LabelTable], options: Options
) -> Proposal | None:
    """Returns what the label files give, if that beats a sound guess at the folders. Raises if they compete."""
    has_sites, flag = len(guess.sites) > 1, f"--layout={_as_flag(tree, guess)}"
    try:
        num_rows = sum(1 for table in tables for _ in table.rows())
        if 2 * num_rows < len(guess.examples):  # they are notes on a few images
            return None
        listed = _from_tables(tree, tables, options)
    except UserError as error:
        if has_sites or any(guess.classes & columns.likely_labels(table) for table in tables):
            return None
        raise UserError(f"{error}\nOr take the folders as classes, with {flag}.") from None

    listed_label = {example.file: example.label for example in listed.examples}
    in_both = [example for example in guess.examples if example.file in listed_label]
    by_folder = [example.label for example in in_both]
    by_file = [listed_label[example.file] for example in in_both]
    if are_same_classes(by_folder, by_file):
        adds_groups = not has_sites and any(example.group for example in listed.examples)
        return (
            listed
            if len({names.folded(example.site) for example in listed.examples}) > len(guess.sites) or adds_groups
            else None
        )
    if not has_sites:
        return listed
    files = layout.few(table.path.name for table in tables)
    choices = [
        f"{flag}   classes {layout.few(by_folder)}",
        f"{files} in place of the folder   classes {layout.few(by_file)}",
    ]
    cause = f"The folders of {tree.root} give other classes than {printable(files)}."
    raise UserError(f"{cause} Choose one:{indented(map(printable, choices))}")


def _as_flag(tree: Tree, guess: FolderLayout) -> str:
    """Returns the `--layout` that asks for what was guessed."""
    example = guess.examples[0]
    folder_names = next(parts for parts, file in tree.images.items() if file == example.file)[:-1]
    roles = {example.split: "split", example.site: "site", example.label: "class"}
    return "/".join(roles.pop(name, "_") for name in folder_names)


def _from_likeliest_file(tree: Tree, options: Options) -> Proposal:
    """Reads a folder in which no label file was recognised. Reading one by itself tells best what is wrong with it."""
    candidates = label_files.candidates(tree)
    cause = f"Found no class folders beneath {tree.root}, and no label file that can be read."
    if options.layout:
        cause = f"--layout={'/'.join(options.layout)} has no class, and {tree.root} has no label file that can be read."
    elif options.columns:
        cause = f"--columns is given, but {tree.root} has no label file with those columns."
    if not candidates:
        raise UserError(f"{cause} Lay the images out as site/class/image, or list them in a file with path and label.")
    likeliest = min(candidates, key=lambda parts: (parts[-1].lower().endswith(".txt"), len(parts)))
    try:
        return Proposal(*list_label_file(Path(tree.others[likeliest]), options))
    except UserError as error:
        raise UserError(f"{cause}\n{error}") from None


def _name_unused_files(tree: Tree) -> str:
    files = printable(some(["/".join(parts) for parts in label_files.candidates(tree)], 3))
    return f"\nNot used: {files}. To read labels from a file, give it in place of the folder." if files else ""


def _count_others(tree: Tree, account: Account) -> None:
    """Counts the files that are no images. Also names the folders that hold only those, since one may be a site."""
    account.others = folders.count_kinds(tree.others)
    with_images = {parts[:depth] for parts in tree.images for depth in range(len(parts))}
    without_images: dict[Parts, list[Parts]] = {}
    for parts in tree.others:
        if top := next((parts[:depth] for depth in range(len(parts)) if parts[:depth] not in with_images), None):
            without_images.setdefault(top, []).append(parts)
    for top, files in without_images.items():
        account.leave_out("no_images", [f"{'/'.join(top)}: {folders.name_kinds(folders.count_kinds(files))}"])
