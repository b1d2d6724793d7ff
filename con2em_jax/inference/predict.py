"""Answers for files and folders of any size, as a stream of CSV."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from scipy.special import softmax

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.base.text import path_cell, printable, spreadsheet_safe
from con2em_jax.data.sources.examples import Example
from con2em_jax.data.sources.names import composed, folded
from con2em_jax.data.sources.options import Options
from con2em_jax.inference.inbox import Inbox
from con2em_jax.inference.model import Model
from con2em_jax.runtime import console
from con2em_jax.runtime.threads import pieces


class _Answer(NamedTuple):
    """What a model makes of one picture, or the sums over a group's."""

    example: Example  # the first
    logits: np.ndarray  # [K]
    foreign: int  # the pictures that look so
    images: int = 1


def write_predictions(
    model: Model,
    inputs: Sequence[str],
    out: IO[str],
    *,
    classes: Sequence[str] = (),
    all_probabilities: bool = False,
    threshold: float | None = None,
    unknown: bool = False,
    per_group: bool = False,
    options: Options | None = None,
    group_pattern: str = "",
) -> None:
    """Writes a row for each readable image, or `per_group`, and says on standard error what it left out.

    With `classes`, the others are ruled out, and the probabilities are those among the rest. A model that tells
    foreign pictures always gets the column `unknown`. With `unknown`, any other model is refused.
    """
    if unknown:
        model.require_cells()
    kept = _find_classes(classes, model.classes)
    names = [model.classes[index] for index in kept]
    if threshold is None and not (classes or per_group):  # the model's own was found for single, free answers
        threshold = model.least_confidence
    header = ["path", "label", "probability"]
    if threshold is not None:
        header.append("review")
    if model.cells:
        header.append("unknown")
    if per_group:
        header += ["group", "images"]
    if all_probabilities:
        header += [f"p({printable(name)})" for name in names]

    inbox = Inbox(model, inputs, options, group_pattern)
    batches: Iterable[Iterable[_Answer]] = _answers(model, inbox)
    if per_group:
        batches = [_by_group([answer for batch in batches for answer in batch], inbox)]
    writer, num_pictures, num_foreign = csv.writer(out, lineterminator="\n"), 0, 0
    writer.writerow(header)
    for batch in batches:
        for example, logits, foreign, images in batch:
            probabilities = softmax(logits[kept] / images)
            confidence = round(probabilities.max(), 6)
            row = [path_cell(example.file), spreadsheet_safe(names[probabilities.argmax()]), f"{confidence:.6f}"]
            if threshold is not None:
                row.append("yes" if confidence < threshold else "no")
            if model.cells:
                row.append("yes" if 2 * foreign >= images else "no")
            if per_group:
                row += [spreadsheet_safe(example.group), str(images)]
            if all_probabilities:
                row += [f"{probability:.6f}" for probability in probabilities]
            writer.writerow(row)
            num_pictures, num_foreign = num_pictures + images, num_foreign + foreign
        out.flush()
    inbox.report("Answered for")
    if num_foreign:
        console.warn(
            f"{num_foreign:,} of {num_pictures:,} pictures look foreign to this model, so doubt their answers. The"
            " column `unknown` marks them."
        )


def _answers(model: Model, inbox: Inbox) -> Iterator[list[_Answer]]:
    for batch in pieces(inbox.pictures("Predicting"), model.network.batch_size):
        logits, _, unknown = model.outputs([picture for _, picture in batch])
        is_foreign = np.zeros(len(batch), bool) if unknown is None else unknown > 1
        yield [_Answer(example, logits[i].astype(float), int(is_foreign[i])) for i, (example, _) in enumerate(batch)]


def _by_group(answers: Sequence[_Answer], inbox: Inbox) -> list[_Answer]:
    """Sums over each group. Two sites may number their patients alike, and a picture without a group is its own."""
    sums: dict[tuple[str, str] | int, _Answer] = {}
    for index, example in enumerate(inbox.grouped([answer.example for answer in answers])):
        answer = answers[index]._replace(example=example)
        key = (folded(answer.example.site), folded(answer.example.group)) if answer.example.group else index
        if (so_far := sums.get(key)) is not None:
            _, logits, foreign, images = so_far
            answer = _Answer(so_far.example, logits + answer.logits, foreign + answer.foreign, images + 1)
        sums[key] = answer
    if sums and not any(answer.example.group for answer in sums.values()):
        raise UserError(
            "--per_group needs groups, and nothing names them. Give a label file with a column `group`, or name their"
            " level of folders, as in --layout=group."
        )
    return list(sums.values())


def _find_classes(wanted: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Returns the ids of the wanted classes, or of all. An entry is one name or several with commas, in any case."""
    ids = {name.casefold(): index for index, name in enumerate(classes)}
    found = set()
    for text in map(composed, wanted):
        for name in [text] if text.casefold() in ids else filter(None, map(str.strip, text.split(","))):
            if name.casefold() not in ids:
                raise unknown_name("class", name, classes)
            found.add(ids[name.casefold()])
    if wanted and not found:
        raise UserError(f"--classes is empty. Choose from: {', '.join(classes)}.")
    return sorted(found) or list(range(len(classes)))
