"""What `con2em data get` and `con2em data check` do. Results go to standard output."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

from con2em_jax import console, files
from con2em_jax.config import validate
from con2em_jax.config_files import load_config
from con2em_jax.data import checks, page, report
from con2em_jax.data.catalog import BENCHMARKS, default_root, find_targets
from con2em_jax.data.locate import find_collection
from con2em_jax.data.prepare import Cache
from con2em_jax.data.splits import split
from con2em_jax.download.get import get as get_benchmark
from con2em_jax.errors import UserError


def get(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    if overrides:
        raise UserError("data get takes no --config settings. Choose its folder with --root=FOLDER.")
    root = Path(options.root).expanduser().resolve() if options.root else default_root()
    print(get_benchmark(options.name, root, [Path(archive).expanduser() for archive in options.archive]))


def check(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    if not (options.images or options.config or "data.root" in overrides):
        raise UserError("Name the images: con2em data check FOLDER_OR_MANIFEST, or --config=pacs for a benchmark.")
    html = options.html and Path(options.html).expanduser()
    if html and html.suffix not in (".html", ".htm"):  # it may be the manifest, in the wrong place
        raise UserError(f"--html would overwrite {html}. Give it a name that ends in .html.")
    root = {"data.root": options.images} if options.images else {}
    config = validate(load_config(options.config or "folder", {**overrides, **root}))
    data = config.data
    collection = find_collection(data.name, data.root, config.trial)
    targets = find_targets(data.test_domains, collection.domains)
    splits = split(Cache.of(data).prepare(collection), targets, config.trial, data.group_pattern)
    findings = checks.check(splits, BENCHMARKS.get(data.name))
    as_json = json.dumps(report.as_json(splits.dataset, findings), indent=2)
    print(as_json if options.json else report.as_text(splits, findings))
    if html:
        with files.writing_to(html.parent):
            html.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(html, page.render(splits, findings, data, config.seed))
        console.note(f"Wrote {html}.")
