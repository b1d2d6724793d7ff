"""What `con2em adapt` does: a model for one new site, from a fit's model and that site's pictures."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.config.defaults import default_config
from con2em_jax.features.linear import Linear
from con2em_jax.inference.cells import Cells
from con2em_jax.inference.inbox import Inbox
from con2em_jax.inference.model import Model
from con2em_jax.inference.network import Network
from con2em_jax.inference.restore import restore
from con2em_jax.inference.solved import Adapted, Origin, read_unadapted, save_solved
from con2em_jax.runtime import hardware
from con2em_jax.runtime.threads import pieces
from con2em_jax.sites import rounds, sheets, site_page
from con2em_jax.sites.adaptation import Adaptation, adaptation, representative_rows, worth_labelling
from con2em_jax.sites.labels import REQUEST, LabelReader, path_key, request
from con2em_jax.sites.looks import look_of
from con2em_jax.sites.rounds import Round
from con2em_jax.sites.shares import read_shares
from con2em_jax.sites.site_page import Outcome, Site
from con2em_jax.storage import exports, layout, models


class _Start(NamedTuple):
    """What is adapted. Every round at a site starts from the same, so that no label counts twice."""

    head: Linear  # calibrated
    cells: Cells
    origin: Origin
    rounds: list[Round]  # the earlier one that was given as the model, if any


def adapt(
    images: PathLike,
    workdir: PathLike,
    out: PathLike,
    *,
    labels: PathLike | Sequence[PathLike] = (),
    shares: str | Mapping[str, float] | None = None,
    backbone: PathLike | None = None,
) -> dict[str, Any]:
    """Writes a model for a new site, a page on how the site differs, and `to_label.csv`. Returns the summary.

    Without labels or shares, the model answers as before. Those of an earlier round at the same site are remembered,
    if that round is in `workdir` or in `out`.

    Args:
      images: a folder of the site's pictures, to any depth. Its folders' names are never taken for labels.
      workdir: a fit, its export, or an adapted model.
      out: the folder to write.
      labels: one or more files with the columns `path` and `label`, such as that `to_label.csv` once it is filled in.
      shares: how common each class is among the pictures, such as `{"ok": 0.95, "dent": 0.05}`, or as for `--shares`.
      backbone: as for `restore`.
    """
    hardware.configure_process()
    root, source, folder = files.local(images).resolve(), files.local(workdir), files.local(out)
    tables = [files.local(path) for path in ([labels] if isinstance(labels, str | os.PathLike) else labels)]
    if not root.is_dir():
        raise UserError(f"{os.fspath(images)} is no folder. Give the folder of the new site's pictures.")
    model = restore(source, backbone=backbone)
    model.require_cells()
    origin = _origin_of(source)
    if folder.resolve() == source.resolve() and not origin.adapted:
        raise UserError("--out would replace the model that it adapts. Give the fit as --workdir, and another --out.")
    given_shares = None if shares is None else read_shares(shares, model.classes)

    with models.claim(folder, "--out") as replaced:
        if replaced and not replaced.get("adapted"):
            raise UserError(f"{folder} holds a fit, which was left alone. Choose another --out.")
        site = _read_site(model, root)
        start = _start(model, source, origin, site)
        earlier = start.rounds + (
            [rounds.round_to_replace(folder, start.origin, root, site.digests)] if replaced else []
        )

        asked = {path: digest for _, record in earlier for path, digest in record.asked.items()}
        known = rounds.gather_labels(LabelReader(model, root, site.paths, site.digests, asked), earlier, tables)
        site_shares = given_shares or next((record.shares for _, record in reversed(earlier) if record.shares), None)
        result = _adapt(model, start, site, known, site_shares)

        to_label = _to_label(site, result, known)
        paths, digests = [site.paths[row] for row in to_label], [site.digests[row] for row in to_label]
        sheet = sheets.place(folder, REQUEST, request(paths, digests))
        named = {digest: name for digest, name in known.items() if name}
        unused = len(named) - len(result.labels)
        outcome = Outcome(result, site_shares, unused, to_label, folder / sheet.name, origin.rehearsal)
        summary = site_page.summarise(model, site, outcome)

        learned_before = origin.adapted["labelled"] if origin.adapted else []
        record = Adapted(
            images=str(root),
            fit=start.origin.source,
            pictures=rounds.sample_of(site.digests),
            labelled=sorted({*learned_before, *(site.digests[row] for row in result.labels)}),
            labels=named,
            shares=site_shares,
            asked=asked | dict(zip(map(path_key, paths), digests, strict=True)),
        )
        mark = replaced["source"] if replaced else models.mark_of(record.fit, record.pictures, named, site_shares)
        beside = {
            **sheet.contents,
            layout.REPORT: site_page.render(model, site, outcome, summary),
            layout.SUMMARY: json.dumps(summary, indent=2) + "\n",
        }
        unadapted = {**start.head._asdict(), "means": start.cells.means, "class_means": start.cells.class_means}
        adapted_origin = origin._replace(source=mark, adapted=record._asdict())
        save_solved(_with_head(model, result), adapted_origin, folder, beside, unadapted)
    return summary


def _origin_of(source: Path) -> Origin:
    if not exports.is_export(source):
        return Origin.read(source)
    index = exports.read_index(source)
    return Origin(default_config(), {}, index["source"], index["rehearsal"])


def _start(model: Model, source: Path, origin: Origin, site: Site) -> _Start:
    assert isinstance(model.network, Network)
    head, cells = Linear(**model.network.variables["params"]["head"]), model.require_cells()
    record = Adapted(**origin.adapted) if origin.adapted else None
    if not (record and rounds.is_same_site(record, site.root, site.digests)):
        return _Start(head.scaled(1 / model.temperature), cells, origin, [])
    if kept := read_unadapted(source):
        head = Linear(kept["kernel"], kept["bias"])
        cells = cells._replace(means=kept["means"], class_means=kept["class_means"])
    return _Start(head, cells, origin._replace(source=record.fit), [Round(source, record)])


def _adapt(
    model: Model, start: _Start, site: Site, known: Mapping[str, str], shares: Mapping[str, float] | None
) -> Adaptation:
    """Remembered labels and shares may name a class that a refit has dropped, and a picture may be gone."""
    if shares and (lost := sorted(name for name in shares.keys() - set(model.classes) if shares[name])):
        raise UserError(
            f"The shares that were given earlier name {lost[0]!r}, which the model lacks. Give --shares anew."
        )
    labels = {
        row: model.classes.index(known[digest])
        for digest, row in site.first_rows.items()
        if known.get(digest) in model.classes
    }
    by_class = np.array([shares.get(name, 0) for name in model.classes]) if shares else None
    unknown = np.asarray(start.cells.unknown(site.features))
    return adaptation(start.head, start.cells, site.features, unknown, labels, by_class)


def _to_label(site: Site, result: Adaptation, known: Mapping[str, str]) -> np.ndarray:
    """The rows to ask for next. None has been looked at before, and none is a copy of another."""
    fresh = [row for digest, row in site.first_rows.items() if digest not in known]
    candidates = np.intersect1d(representative_rows(result.unknown), np.array(fresh, int))
    return worth_labelling(site.features, candidates, np.array(list(result.labels), int))


def _with_head(model: Model, result: Adaptation) -> Model:
    network = model.network
    assert isinstance(network, Network)
    variables = {**network.variables, "params": {**network.variables["params"], "head": result.head._asdict()}}
    network = dataclasses.replace(network, variables=variables)
    return dataclasses.replace(model, step=0, network=network, temperature=1.0, cells=result.cells)


def _read_site(model: Model, root: Path) -> Site:
    network = model.network
    assert isinstance(network, Network)
    inbox, paths, digests, features, looks = Inbox(model, [str(root)]), [], [], [], []
    for batch in pieces(inbox.pictures("Encoding"), network.batch_size):
        pictures = [picture for _, picture in batch]
        paths += [path for path, _ in batch]
        digests += [picture.digest for picture in pictures]
        looks += [look_of(picture.pixels) for picture in pictures]
        features.append(network.logits_and_features(pictures)[1])
    inbox.report("Read")
    return Site(root, paths, digests, np.concatenate(features), np.mean(looks, axis=0))
