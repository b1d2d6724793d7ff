"""`data.corrections`: labels that replace those of the data, so that no file of the user's has to be moved."""

from collections.abc import Sequence
from pathlib import Path

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.text import counted, path_cell, spreadsheet_safe
from con2em_jax.data.sources import label_files, names
from con2em_jax.data.sources.examples import Account, Example


def read(path: str) -> dict[str, str]:
    """Returns the labels of a table of `path` and `label`, by path as it is typed there."""
    labels: dict[str, str] = {}
    for _, typed, label, _ in label_files.paths_and_labels(Path(path)):
        if label and names.folded(labels.setdefault(typed, label)) != names.folded(label):
            raise UserError(f"{path} gives {typed} two labels. Keep one.")
    return labels


def corrected(examples: Sequence[Example], path: str, account: Account) -> list[Example]:
    """Returns the examples with the labels of the table at `path`, which names pictures as `wrong_labels.csv` does."""
    classes = sorted({example.label for example in examples})
    class_named = {names.folded(form(name)): name for form in (spreadsheet_safe, str) for name in classes}
    index_of = {form(example.path): index for form in (path_cell, str) for index, example in enumerate(examples)}
    changed = list(examples)
    for typed, label in read(path).items():
        if (index := index_of.get(typed, index_of.get(typed.replace("\\", "/")))) is None:
            raise UserError(
                f"{path}: the data has no picture {typed}. Write it as wrong_labels.csv does, or delete it."
            )
        if names.folded(label) not in class_named:
            raise UserError(f"{path}: {unknown_name('class', label, classes)}")
        changed[index] = examples[index]._replace(label=class_named[names.folded(label)])
    count = sum(old.label != new.label for old, new in zip(examples, changed, strict=True))
    account.notes.append(f"{Path(path).name} corrects {counted(count, 'label')}.")
    return changed
