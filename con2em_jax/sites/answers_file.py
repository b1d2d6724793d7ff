"""`held_out.csv`: each picture's answer from a model that never saw its site, to go on with in other tools."""

import csv
import io
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from con2em_jax.base.text import path_cell, printable, spreadsheet_safe
from con2em_jax.data.pipeline.dataset import Dataset, Place
from con2em_jax.data.pipeline.groups import is_named
from con2em_jax.sites.calibration import Answers


def text(dataset: Dataset, classes: Sequence[str], places: Sequence[Place], answers: Answers) -> str:
    """Returns the file for the pictures at these places, from their calibrated answers."""
    writer = csv.writer(content := io.StringIO(), lineterminator="\n")
    writer.writerow(["path", "site", "group", "label", "predicted", *(f"p({printable(name)})" for name in classes)])
    columns = answers.labels, answers.predicted, softmax(answers.logits.astype(np.float64), axis=1)
    for (site, row), label, predicted, probabilities in zip(places, *columns, strict=True):
        group = dataset.groups[site][row]
        named = dataset.domains[site], group if is_named(group) else "", classes[label], classes[predicted]
        shares = (f"{probability:.6f}" for probability in probabilities)
        writer.writerow([path_cell(dataset.paths[site][row]), *map(spreadsheet_safe, named), *shares])
    return content.getvalue()
