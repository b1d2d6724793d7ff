"""The pictures that `predict` and `adapt` are given: files, folders, and label files that list them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import counted, printable
from con2em_jax.data.images.formats import MissingExtraError
from con2em_jax.data.sources import folders, label_files, layout, listed, names, patients
from con2em_jax.data.sources.examples import Account, Example
from con2em_jax.data.sources.options import Options
from con2em_jax.inference.model import Model, Tally
from con2em_jax.inference.network import Picture
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import count_workers, each


class Inbox:
    """Reads pictures as a model does, and keeps an account of all that the inputs held.

    A picture's group is the one that its label file or `--layout` gives. `grouped` finds others.
    """

    def __init__(
        self, model: Model, inputs: Sequence[str], options: Options | None = None, group_pattern: str = ""
    ) -> None:
        self._model, self._inputs, self._options, self._pattern = model, inputs, options or Options(), group_pattern
        self._read, self._skipped, self._tally = 0, 0, Tally()
        self._other_kinds: Counter[str] = Counter()

    def pictures(self, doing: str) -> Iterator[tuple[Example, Picture]]:
        """Yields each readable picture with what is said of its file. `doing` is the title of the progress bar."""
        for example, picture in each(self._load, self._examples(), doing, count_workers(0)):
            if isinstance(picture, UserError):
                self._skip(picture)
            else:
                self._read += 1
                self._tally.add(example.file, picture.remarks)
                yield example, picture

    def grouped(self, examples: Sequence[Example]) -> list[Example]:
        """Gives ungrouped examples the groups of the model's `group_pattern`, or else those that `fit` would find."""
        if any(example.group for example in examples) or "group" in self._options.columns:
            return list(examples)
        if self._pattern:
            return [example._replace(group=names.group_in(example.path, self._pattern)) for example in examples]
        found = patients.grouped(examples, account := Account())
        for note in account.notes:
            console.note(note)
        return [example._replace(group=example.group.lstrip("/")) for example in found]

    def files(self) -> list[str]:
        """Returns the files, without reading them."""
        return [example.file for example in self._examples()]

    def report(self, done: str) -> None:
        """Says how many pictures were `done`, and what was left out. Raises if there was no picture."""
        self._tally.warn()
        others = f" Left out {printable(folders.name_kinds(self._other_kinds))}." if self._other_kinds else ""
        if not self._read:
            where = printable(", ".join(self._inputs[:3]))
            raise UserError(f"Found no readable image in {where}.{others} Give image files, folders or label files.")
        skipped = f", and skipped the {self._skipped:,} named above" if self._skipped else ""
        console.note(f"{done} {counted(self._read, 'image')}{skipped}.{others}")

    def _examples(self) -> Iterator[Example]:
        for name in self._inputs:
            if Path(name).is_dir():
                yield from self._in_folder(Path(name))
            elif label_files.is_named_as_one(name):
                yield from self._listed(Path(name))
            else:
                yield Example(name, "", "", source=name)

    def _in_folder(self, root: Path) -> Iterator[Example]:
        for file in folders.walk(root, self._skip, self._other_kinds):
            parts = Path(file).relative_to(root).parts
            level = layout.levels_of(parts, self._options.layout)
            yield Example("/".join(parts), level.get("site", ""), "", level.get("group", ""), source=file)

    def _listed(self, path: Path) -> list[Example]:
        try:
            examples, account = listed.list_pictures(path, self._options)
        except UserError as error:
            if len(self._inputs) == 1:
                raise
            self._skip(error)  # as a note that `inbox/*` took along
            return []
        for missing in account.left_out.get("missing_files", []):
            self._skip(UserError(f"{path} lists {missing}, and there is no such file."))
        return examples

    def _load(self, example: Example) -> tuple[Example, Picture | UserError]:
        try:
            return example, self._model.load(example.file)
        except MissingExtraError:  # a site of such files must not pass for one of damaged files
            raise
        except UserError as error:
            return example, error

    def _skip(self, problem: UserError) -> None:
        self._skipped += 1
        console.warn(printable(str(problem)))
