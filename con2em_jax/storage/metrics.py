"""The figures of an evaluation, and their keys in a record."""

from typing import NamedTuple


class Figure(NamedTuple):
    """A figure that sums up several domains."""

    title: str
    of_domain: str  # the attribute of each domain's `Score` that it is made from
    is_worst: bool = False  # whether it is the least of those, rather than their mean

    def key(self, domain: int, part: str) -> str:
        """Returns the key of one part's figure in a record, spelt as DomainBed spells `env0_in_acc`."""
        return f"env{domain}_{part}_{self.of_domain.replace('accuracy', 'acc')}"


# Older records have only the first three, and only data with groups has the worst group.
FIGURES = {
    "accuracy": Figure("accuracy", "accuracy"),
    "balanced_accuracy": Figure("balanced accuracy", "balanced_accuracy"),
    "macro_f1": Figure("macro-F1", "macro_f1"),
    "present_macro_f1": Figure("macro-F1 of present classes", "present_macro_f1"),
    "worst_domain_accuracy": Figure("worst-domain accuracy", "accuracy", is_worst=True),
    "worst_cell_accuracy": Figure("worst-cell accuracy", "worst_cell_accuracy", is_worst=True),
    "worst_group_accuracy": Figure("worst-group accuracy", "worst_group_accuracy", is_worst=True),
    "calibration_error": Figure("calibration error", "calibration_error"),
    "log_loss": Figure("log loss", "loss"),
}
CALIBRATION = ("calibration_error", "log_loss")  # in which lower is better. Any other figure can select a step
WORST = tuple(name for name, figure in FIGURES.items() if figure.is_worst)
