"""Runs `con2em data get` and `con2em data check`. Results go to standard output."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.data.checks import listing, page
from con2em_jax.data.sources import plain_table
from con2em_jax.data.sources.catalog import default_root
from con2em_jax.data.sources.download.get import get as get_benchmark
from con2em_jax.data.sources.locate import find_collection
from con2em_jax.data.sources.options import Options
from con2em_jax.data.task import Task
from con2em_jax.runtime import console
from con2em_jax.training.configure import load_config, validate


def get(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Fetches a benchmark, and prints its folder."""
    if overrides:
        raise UserError("data get takes no --config settings. Choose its folder with --root=FOLDER.")
    root = files.local(options.root).resolve() if options.root else default_root()
    print(get_benchmark(options.name, root, [files.local(archive) for archive in options.archive]))


def check(options: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Prints a data set's counts and findings, and writes their page if asked to."""
    if not (options.images or options.config or "data.root" in overrides):
        raise UserError("Name the images: con2em data check FOLDER_OR_MANIFEST, or --config=pacs for a benchmark.")
    html = options.html and files.local(options.html)
    if html and html.suffix not in (".html", ".htm"):  # it may be the manifest, in the wrong place
        raise UserError(f"--html would overwrite {html}. Give it a name that ends in .html.")
    root = {"data.root": options.images} if options.images else {}
    config = validate(load_config(options.config or "folder", {**overrides, **root}))
    if options.table:
        _write_table(files.local(options.table), config)
    task = Task.find(config.data, config.trial)
    splits, findings = task.splits, task.findings()
    as_json = json.dumps(listing.as_json(splits.dataset, findings, task.account), indent=2)
    print(as_json if options.json else listing.as_text(splits, findings))
    if html:
        with files.writing_to(html.parent):
            html.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(html, page.render(splits, findings, config.data, config.seed))
        console.note(f"Wrote {html}.")


def _write_table(path: Path, config: ConfigDict) -> None:
    """Where nothing was understood, it lists the images with their folders, and the check goes on to say why."""
    data, root = config.data, Path(config.data.root)
    if path.suffix.lower() != ".csv":
        raise UserError(f"--table writes CSV. Give {path} a name that ends in .csv.")
    try:
        examples = find_collection(data.name, data.root, config.trial, Options.of(data)).examples()
    except UserError as error:
        if not (root.exists() and plain_table.write_unlabelled(path, root if root.is_dir() else root.parent)):
            raise
        cause = str(error).removesuffix(plain_table.WAY_OUT)
        raise UserError(f"{cause}Or fill in the labels of {path}, which lists the images, and give that.") from None
    plain_table.write_understood(path, examples)
    console.note(f"Wrote {path}. Correct it as you like, and give it in place of {root}.")
