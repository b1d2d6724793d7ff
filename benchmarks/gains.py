"""Prints and draws each method's gain over ERM, for each data set and over all their sites.

python -m benchmarks.gains results/last_stage --figure=docs/figures/gains.png

A site's gain is the mean over its trials, with the run and the step that source validation selects. The 95% intervals
are Student's, over sites. A data set has too few of those, so its interval takes the variance within all data sets.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import stdtrit

from con2em_jax.base.text import table
from con2em_jax.rendering import drawing
from con2em_jax.reports.document import Report
from con2em_jax.reports.selection import TRAINING_DOMAIN
from con2em_jax.reports.statistics import Difference

ALL = "all sites"
Gains = Mapping[str, Sequence[float]]  # by data set, one for each site


def site_gains(folder: Path) -> dict[str, dict[str, list[float]]]:
    """Returns each method's gains, from the runs or studies beneath `folder`."""
    gains: dict[str, dict[str, list[float]]] = {}
    for results in Report.of(folder).tables:
        for row in results.rows if results.selection is TRAINING_DOMAIN else ():
            by_site = [row.difference(results.baseline, [site]) for site in results.columns]
            if all(by_site):
                gains.setdefault(row.example.given_name, {})[results.dataset] = [gain.mean for gain in by_site if gain]
    return gains


def over_sites(gains: Gains) -> dict[str, Difference]:
    """Returns the mean gain with its interval, for each data set and for `ALL`."""
    everywhere = np.concatenate(list(gains.values()))
    freedom = len(everywhere) - len(gains)
    within = sum(len(sites) * float(np.var(sites)) for sites in gains.values()) / freedom
    by_dataset = {name: _mean(np.array(sites), within, freedom) for name, sites in gains.items()}
    return by_dataset | {ALL: _mean(everywhere, everywhere.var(ddof=1), len(everywhere) - 1)}


def _mean(sites: np.ndarray, variance: float, freedom: int) -> Difference:
    mean, half = sites.mean(), stdtrit(freedom, 0.975) * np.sqrt(variance / len(sites))
    return Difference(mean, (mean - half, mean + half), len(sites))


def draw(by_method: Mapping[str, Gains]) -> Figure:
    """Draws a group of intervals for each data set, with a dot for each site."""
    figure, ((axis,),) = drawing.panels(1, 1, 7.5, 3.4)
    axis.axhline(0, color="0.4", lw=0.8)
    for place, ((method, gains), colour) in enumerate(
        zip(by_method.items(), drawing.colours(len(by_method)), strict=True)
    ):
        means = over_sites(gains)
        x = np.arange(len(means)) + 0.6 * (place + 0.5) / len(by_method) - 0.3
        centres, tops = 100 * np.array([(gain.mean, max(gain.interval or ())) for gain in means.values()]).T
        axis.errorbar(x, centres, tops - centres, fmt="o", capsize=3, color=colour, label=method)
        for left, sites in zip(x, gains.values(), strict=False):
            axis.plot([left + 0.06] * len(sites), 100 * np.array(sites), ".", ms=4, alpha=0.5, color=colour)
        axis.set_xticks(range(len(means)), [f"{name}\nn = {gain.n}" for name, gain in means.items()])
    axis.set_ylabel("gain over ERM (points of accuracy)")
    figure.legend(loc="outside upper center", ncols=len(by_method), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the sweeps or studies of several data sets beneath it")
    parser.add_argument("--figure", type=Path, help="the picture to write")
    options = parser.parse_args()
    by_method = site_gains(options.folder)
    means = {method: over_sites(gains) for method, gains in by_method.items()}
    header = ["minus ERM", *next(iter(means.values()))]
    print(table([header, *([method, *map(str, gains.values())] for method, gains in means.items())]))
    if options.figure:
        with drawing.style():
            draw(by_method).savefig(options.figure, dpi=130)


if __name__ == "__main__":
    main()
