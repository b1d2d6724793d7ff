"""Measures `fit`'s solved head, `adapt` and `unknown`, and prints the tables of docs/fit_results.md."""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.sites import precision, quality, scale, wrong_labels
from con2em_jax.base.text import table
from con2em_jax.runtime import console, hardware
from con2em_jax.sites.recipes import DEFAULT_ENCODER


def main() -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sites", description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="FOLDER[=PROMPT]", help="each as site/class/image")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER, help="the pretrained weights, such as those of --quick")
    parser.add_argument("--most", type=int, default=120, help="the images to sample from each site")
    parser.add_argument("--scale", nargs="*", choices=scale.CASES, help="time these cases, by default all")
    parser.add_argument("--draws", type=int, default=20, help="of the pictures to label, at each site")
    parser.add_argument("--resnet", action="store_true", help="also fine-tune a ResNet without each site")
    parser.add_argument("--precision", action="store_true", help="only compare int8 with float32")
    parser.add_argument("--json", type=Path, help="also keep each site's figures in this file")
    options = parser.parse_args()
    if not (options.sets or options.scale is not None):
        parser.error("name some data sets, or add --scale")
    console.quieten_libraries()
    hardware.configure_process()

    with tempfile.TemporaryDirectory() as scratch:
        sets = {}
        for argument in options.sets:
            folder, _, prompt = argument.partition("=")
            root = Path(folder).resolve()
            encoded = functools.partial(quality.encoded, root, prompt, options.encoder, options.most, Path(scratch))
            if options.precision:
                figures = precision.measure(encoded("int8").solver, encoded("float32").solver)
                print(table([[root.name, "%"], *([name, f"{value:.1f}"] for name, value in figures.items())]))
            else:
                sets[root.name] = encoded()
        found = {name: quality.measure(name, sets, options.draws, options.resnet) for name in sets}
        for name, sites in found.items():
            rows = [[name, *sites, "mean ± sd"]]
            for figure in dict.fromkeys(figure for site in sites.values() for figure in site):
                values = np.array([site.get(figure, np.nan) for site in sites.values()])  # a small site lacks some
                spread = f"{np.nanmean(values):.1f} ± {np.nanstd(values, ddof=1):.1f}"
                rows.append([figure, *(f"{value:.1f}" for value in values), spread])
            print(table(rows), end="\n\n", flush=True)
            print(table(wrong_labels.measure(sets[name].solver)), end="\n\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(found, indent=1) + "\n")
        for case in [] if options.scale is None else options.scale or scale.CASES:
            print(f"{case}: {scale.CASES[case](Path(scratch) / case)}", flush=True)


if __name__ == "__main__":
    main()
