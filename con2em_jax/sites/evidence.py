"""What a fit has found out, by either recipe. The estimate, the verdict and the page are made from it."""

import csv
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from con2em_jax.base.text import path_cell, spreadsheet_safe
from con2em_jax.data.checks.findings import Finding
from con2em_jax.data.pipeline.dataset import Place
from con2em_jax.data.pipeline.splits import Splits
from con2em_jax.data.task import Task
from con2em_jax.sites import copies
from con2em_jax.sites.answers import Answers
from con2em_jax.sites.suspects import probably_wrong
from con2em_jax.storage import layout


class Disagreement(NamedTuple):
    """Between a picture's label and a model that was not trained on the picture."""

    site: int
    row: int
    label: str
    answer: str
    probability: float


class Evidence(NamedTuple):
    """`rows` has an entry for each site, and `answers` and `temperatures` one for each of `scored_sites`."""

    splits: Splits
    rows: Sequence[np.ndarray]  # the pictures that count
    answers: Sequence[Answers]
    temperatures: Sequence[float]  # each fitted without its site
    findings: Sequence[Finding]
    suspects: Sequence[Disagreement] = ()  # the probably wrong labels
    suspects_file: str = layout.SUSPECTS
    copies: Sequence[int] = ()  # for each site, how many of its pictures another has too

    @property
    def scored_sites(self) -> list[int]:
        """The numbers of the sites that have answers. It takes two sites with pictures that count to have any."""
        return [site for site, rows in enumerate(self.rows) if len(rows)] if self.answers else []

    @property
    def scored_names(self) -> list[str]:
        return [self.splits.dataset.domains[site] for site in self.scored_sites]

    def without_copies(self, shared: Sequence[Sequence[Place]]) -> "Evidence":
        """Leaves out the pictures of these sets, from `copies_across_sites`, and any site that has no other."""
        if not shared:
            return self
        is_copy = copies.are_copies(shared, self.rows)
        kept = [site for site in self.scored_sites if not is_copy[site].all()]
        kept = kept if len(kept) > 1 else []
        return self._replace(
            rows=[rows[~mask] for rows, mask in zip(self.rows, is_copy, strict=True)],
            answers=[Answers(*(field[~is_copy[site]] for field in self.answers[site])) for site in kept],
            temperatures=[self.temperatures[site] for site in kept],
            findings=[*self.findings, copies.finding_of(self.splits.dataset, shared)],
            copies=[int(mask.sum()) for mask in is_copy],
        )

    def disagreements(self, site: int, answers: Answers, temperature: float, among: np.ndarray) -> list[Disagreement]:
        """Those of the mask `among` a site's rows, the surest first."""
        classes, given, sureness = self.splits.classes, answers.given, answers.confidence(temperature)
        found = []
        for index in sorted(np.flatnonzero(among), key=lambda index: -sureness[index]):
            label, answer = classes[answers.labels[index]], classes[given[index]]
            found.append(Disagreement(site, int(self.rows[site][index]), label, answer, float(sureness[index])))
        return found

    def suspecting(self, answers: Sequence[Answers], temperatures: Sequence[float]) -> "Evidence":
        """With the labels that these answers, one set for each site's `rows`, give good reason to doubt."""
        found = []
        for site, is_doubted in enumerate(probably_wrong(answers, temperatures)):
            found += self.disagreements(site, answers[site], temperatures[site], is_doubted)
        return self._replace(suspects=sorted(found, key=lambda one: -one.probability))

    def suspects_csv(self) -> str:
        dataset, writer = self.splits.dataset, csv.writer(out := io.StringIO(), lineterminator="\n")
        writer.writerow(["path", "site", "label", "suggested", "probability"])
        for site, row, label, answer, probability in self.suspects:
            names = map(spreadsheet_safe, [dataset.domains[site], label, answer])
            writer.writerow([path_cell(dataset.paths[site][row]), *names, f"{probability:.3f}"])
        return out.getvalue()


def findings_of(task: Task) -> list[Finding]:
    """Those of the data, but for copies across sites, which `Evidence.without_copies` deals with and reports."""
    return [finding for finding in task.findings() if finding.kind != "duplicates"]
