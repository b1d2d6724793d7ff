"""What encoding in int8 costs at held-out sites, beside float32."""

import numpy as np

from con2em_jax.sites.calibration import Answers
from con2em_jax.sites.solver import Solver


def measure(in_int8: Solver, in_float32: Solver) -> dict[str, float]:
    """Returns means over the held-out sites, in percent. Both solvers have the same examples."""
    examples, found = in_int8.examples, []
    for site in np.unique(examples.sites):
        here = examples.sites == site
        scored = here & examples.is_scored
        rounded, exact = (solver.encodings[0].features[scored] for solver in (in_int8, in_float32))
        head, exact_head = (solver.solve(~here).head for solver in (in_int8, in_float32))
        answers, labels = Answers(head(rounded), examples.labels[scored]), examples.labels[scored]
        agreement = np.mean(head(exact).argmax(axis=1) == answers.predicted)
        found.append([answers.balanced_accuracy, Answers(exact_head(exact), labels).balanced_accuracy, agreement])
    names = ["fitted in int8", "fitted in float32", "the int8 model's answers that float32 repeats"]
    return dict(zip(names, 100 * np.mean(found, axis=0), strict=True))
