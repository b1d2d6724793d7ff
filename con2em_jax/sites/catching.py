"""`--catch`: raises a costly class's logit until enough of its pictures are found, at the price of false alarms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.data.sources import names
from con2em_jax.inference.model import Catch
from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.intervals import LEVEL, effective_size, least_share, size_to_show

_RECALLS = (0.5, 0.8, 0.9, 0.95, 0.99)  # in the table of the trade
_CLEARANCE = 1e-3  # by which the last picture that must be caught is over the line


def read_catch(given: str | Mapping[str, float], classes: Sequence[str]) -> Catch:
    """Reads "dent:0.95" or {"dent": 0.95}. The rule has no offset yet."""
    try:
        ((typed, number),) = [given.rsplit(":", 1)] if isinstance(given, str) else given.items()
        recall = float(number)
    except (TypeError, ValueError):
        typed, recall = "", np.nan
    name = {names.folded(name): name for name in classes}.get(names.folded(str(typed)))
    if not 0 < recall < 1 or (name is None and ":" in str(typed)):
        raise UserError(
            f"--catch takes one class and a recall between 0 and 1, as in --catch=dent:0.95, not {given!r}."
        )
    if name is None:
        raise UserError(f"--catch: {unknown_name('class', typed, classes)}")
    return Catch(name, recall)


class Trade(NamedTuple):
    """How recall and false alarms follow the offset, among n pictures that the model did not learn from."""

    margins: np.ndarray  # [n], the offset beyond which each is taken for the costly class
    is_costly: np.ndarray  # [n]
    weights: np.ndarray  # [n]
    groups: np.ndarray  # [n]

    @classmethod
    def of(cls, answers: Answers, label: int, groups: np.ndarray, sites: np.ndarray | None = None) -> "Trade":
        """Each site weighs the same. Pictures count only where the model knew the class `label` and another."""
        margins = np.delete(answers.logits, label, axis=1).max(axis=1, initial=-np.inf) - answers.logits[:, label]
        kept, is_costly = np.isfinite(margins), answers.labels == label
        cells = (0 if sites is None else 2 * sites[kept]) + is_costly[kept].astype(int)
        return cls(margins[kept], is_costly[kept], 1 / np.bincount(cells)[cells], groups[kept])

    def offset_for(self, recall: float) -> float:
        """Returns the least offset at which the recall is shown to hold, or else that which catches every picture."""
        margins, weights = self.margins[self.is_costly], self.weights[self.is_costly]
        if not len(margins):
            return 0.0
        order, size = np.argsort(margins), self._size
        caught = np.minimum(np.cumsum(weights[order]) / weights.sum(), 1)
        last = next((rank for rank, share in enumerate(caught) if least_share(share, size) >= recall), -1)
        return max(float(margins[order[last]]) + _CLEARANCE, 0.0)

    def at(self, offset: float) -> dict[str, Any]:
        """Returns the shares of the costly pictures and of the others that are taken for the class at this offset."""

        def taken(among: np.ndarray) -> float | None:
            return float(np.average(self.margins[among] < offset, weights=self.weights[among])) if among.any() else None

        recall = taken(self.is_costly)
        least = least_share(recall, self._size) if recall else 0.0
        return {"recall": recall, "least_recall": least, "false_alarms": taken(~self.is_costly)}

    def summary(self, catch: Catch) -> dict[str, Any]:
        """Returns the summary's "catch"."""
        offsets = sorted({0.0, catch.offset, *map(self.offset_for, _RECALLS)})
        return {
            "class": catch.name,
            "wanted": catch.recall,
            "pictures": int(self.is_costly.sum()),
            **self.at(catch.offset),
            "trade": [self.at(offset) | {"chosen": offset == catch.offset} for offset in offsets],
        }

    @property
    def _size(self) -> float:
        return effective_size(self.groups[self.is_costly], self.weights[self.is_costly])


def catch_in_words(found: Mapping[str, Any], where: str) -> Iterator[str]:
    """Yields the sentences of the summary's "catch". `where` says which pictures it was measured on."""
    name, wanted = found["class"], f"{100 * found['wanted']:g}%"
    needed = f"To show {wanted} takes at least {size_to_show(found['wanted'])} pictures of it, of different groups."
    if not found["pictures"]:
        yield f"Nothing shows how much of {name} is caught {where}. {needed}"
        return
    alarms = "" if found["false_alarms"] is None else f", and takes {found['false_alarms']:.0%} of the rest for it"
    yield f"With the rule for {name}, the model catches {found['recall']:.0%} of that class {where}{alarms}."
    shown = f"With {LEVEL:.0%} confidence, its recall there is at least {np.floor(100 * found['least_recall']):.0f}%"
    yield f"{shown}." if found["least_recall"] >= found["wanted"] else f"{shown}, so {wanted} is not promised. {needed}"


def trade_rows(found: Mapping[str, Any] | None) -> list[list[str]]:
    """Returns the table of the trade with its header, or nothing if there is none to show."""
    if not found or found["recall"] is None or found["false_alarms"] is None:
        return []
    rows = [["rule", f"{found['class']} caught", f"at least, with {LEVEL:.0%} confidence", "false alarms"]]
    for index, step in enumerate(found["trade"]):
        title = "this model's" if step["chosen"] else "another" if index else "none"
        rows.append([title, *(f"{step[key]:.1%}" for key in ("recall", "least_recall", "false_alarms"))])
    return rows
