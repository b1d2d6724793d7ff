"""`adapt`: makes a model for one new site, from a fit's model and that site's pictures."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.files import PathLike
from con2em_jax.data.sources.options import Options, parse_columns, parse_layout
from con2em_jax.data.sources.plain_table import as_path
from con2em_jax.inference.inbox import Inbox
from con2em_jax.inference.restore import open_model
from con2em_jax.inference.stored import save_model
from con2em_jax.runtime import hardware
from con2em_jax.sites import asking, label_page, rounds, sheets, site_page
from con2em_jax.sites.catching import read_catch
from con2em_jax.sites.labels import REQUEST, LabelReader, path_key, request
from con2em_jax.sites.new_site import NewSite
from con2em_jax.sites.shares import read_shares
from con2em_jax.sites.site_model import Knowledge, site_model
from con2em_jax.sites.vouching import ERROR_RATE
from con2em_jax.storage import models
from con2em_jax.storage.layout import LABEL_PAGE, REPORT, SUMMARY
from con2em_jax.storage.models import claim


def adapt(
    images: Any,
    workdir: PathLike,
    out: PathLike,
    *,
    labels: PathLike | Sequence[PathLike] = (),
    shares: str | Mapping[str, float] | None = None,
    catch: str | Mapping[str, float] | None = None,
    count: int = asking.TO_LABEL,
    error_rate: float = ERROR_RATE,
    layout: str = "",
    columns: str = "",
    backbone: PathLike | None = None,
    method: PathLike | None = None,
) -> dict[str, Any]:
    """Writes a model for a new site, a report on it, and a page to label more pictures on. Returns the summary.

    Without labels or shares, the model answers as before. Those of an earlier round at the same site are remembered,
    and so is `catch`, if that round is in `workdir` or in `out`.

    Args:
      images: a folder of the site's pictures, to any depth, or a label file that lists them, with or without labels.
        A table from pandas or Arrow will do too. The names of folders are never taken for labels.
      workdir: a fit, its export, or an adapted model.
      out: the folder to write.
      labels: one or more files with the columns `path` and `label`, such as the page saves.
      shares: how common each class is among the pictures, such as `{"ok": 0.95, "dent": 0.05}`, or as for `--shares`.
      catch: a costly class and the least share of it to find, such as `{"dent": 0.95}`. By default it is the fit's.
      count: the number of pictures to ask labels for.
      error_rate: the share of mistakes that is allowed among the answers that go unchecked.
      layout: as for `--layout`, to name the level of folders that holds the groups.
      columns: as for `--columns`.
      backbone: as for `restore`.
      method: as for `restore`.
    """
    hardware.use_compilation_cache()
    source, folder = files.local(workdir), files.local(out)
    root = as_path(images, folder).resolve()
    tables = [files.local(path) for path in ([labels] if isinstance(labels, str | os.PathLike) else labels)]
    if not root.exists():
        raise UserError(f"{os.fspath(images)} does not exist. Give the new site's folder, or a file that lists it.")
    if not (isinstance(count, int) and 1 <= count <= label_page.MOST):
        raise UserError(f"--count is a number of pictures from 1 to {label_page.MOST:,}, not {count!r}.")
    if not 0 < error_rate < 1:
        raise UserError(f"--error_rate is a share between 0 and 1, such as 0.05, not {error_rate:g}.")
    model, origin = open_model(source, method=method, backbone=backbone)
    model.require_cells()
    if folder.resolve() == source.resolve() and not origin.adapted:
        raise UserError("--out would replace the model that it adapts. Give the fit as --workdir, and another --out.")
    given_shares = None if shares is None else read_shares(shares, model.classes)
    options = Options(layout=parse_layout(layout), columns=parse_columns(columns))

    with claim(folder, "adapt") as replaced:
        site = NewSite.read(model, root, Inbox(model, [str(root)], options, origin.config.data.group_pattern))
        start, fit_source, earlier = rounds.start_of(model, origin, source, site)
        if replaced:
            earlier[folder] = rounds.round_to_replace(folder, replaced, origin._replace(source=fit_source), site)
        past = rounds.merged(earlier)
        known = rounds.gather_labels(LabelReader(model, site, past.asked, past.new_classes), earlier, tables)

        # A remembered label may name a class that a refit has dropped, and its picture may be gone.
        named = {digest: name for digest, name in known.items() if name}
        dropped = set(past.labels.values()) - {*start.classes, *past.new_classes}
        usable = {digest: row for digest, row in site.first_rows.items() if named.get(digest, "") not in {"", *dropped}}
        classes = list(dict.fromkeys([*start.classes, *(named[digest] for digest in usable)]))
        wanted = past.catch if catch is None else catch
        told = Knowledge(
            labels={row: named[digest] for digest, row in usable.items()},
            drawn=[usable[digest] for digest in past.drawn if digest in usable],
            passed_over=sum(known.get(digest) == "" for digest in past.drawn),
            shares=given_shares or past.shares,
            catch=None if wanted is None else read_catch(wanted, classes),
            error_rate=error_rate,
        )
        unadapted = site.unadapted(dataclasses.replace(start, catch=None))
        adapted, promise = site_model(start, unadapted, told)

        fresh = np.array([row for digest, row in site.first_rows.items() if digest not in known], int)
        to_label = asking.draw(unadapted.points, site.groups, fresh, count)
        paths, digests = [site.paths[row] for row in to_label], [site.digests[row] for row in to_label]
        sheet_rows = list(request(paths, digests))
        sheet = sheets.place(folder, REQUEST, sheet_rows)
        outcome = site_page.Outcome(
            unknown=unadapted.outputs.unknown,
            before=site.outputs(start).logits.argmax(axis=1),
            after=site.outputs(adapted).logits.argmax(axis=1),
            told=told,
            unused_labels=len(named) - len(usable),
            new_classes=adapted.classes[len(start.classes) :],
            promise=promise,
            to_label=to_label,
            sheet=folder / sheet.name,
            rehearsal=origin.rehearsal,
        )
        summary = site_page.summarise(adapted, site, outcome)

        record = rounds.Record(
            images=str(root),
            fit=fit_source,
            pictures=rounds.sample_of(site.digests),
            labelled=sorted({*(origin.adapted["labelled"] if origin.adapted else []), *usable}),
            labels=named,
            shares=told.shares,
            asked={**past.asked, **dict(zip(map(path_key, paths), digests, strict=True))},
            drawn=sorted({*past.drawn, *digests}),
            new_classes=outcome.new_classes,
            catch=told.catch and {told.catch.name: told.catch.recall},
        )
        mark = replaced.source if replaced else models.mark_of(fit_source, record.pictures, named, told.shares)
        pictures = map(model.original, paths)
        beside = {
            **sheet.contents,
            LABEL_PAGE: label_page.for_adapt(site.root.name, adapted.classes, sheet_rows, pictures, sheet.name),
            REPORT: site_page.render(adapted, site, outcome, summary),
            SUMMARY: json.dumps(summary, indent=2) + "\n",
        }
        # The fit's figures are about any new site, and a promise is about one alone.
        figures = site_page.figures(promise) or ({} if "interval" in origin.figures else origin.figures)
        origin = origin._replace(source=mark, adapted=record._asdict(), command="adapt", figures=figures)
        save_model(adapted, origin, folder, beside, checked=rounds.start_files(start))
    return summary
