"""Makes the prepared copy of a collection: decodes each image once, and stores it or says why not."""

import bisect
import collections
import functools
import itertools
import json
from pathlib import Path
from typing import NamedTuple

from con2em_jax.base import files
from con2em_jax.base.errors import UserError
from con2em_jax.base.text import printable
from con2em_jax.data.images import decoding, similarity
from con2em_jax.data.images.formats import MissingExtraError
from con2em_jax.data.images.reading import Reading
from con2em_jax.data.images.remarks import Remark
from con2em_jax.data.images.scales import Extent
from con2em_jax.data.pipeline import builder
from con2em_jax.data.pipeline.dataset import INDEX, THUMBNAILS, Place
from con2em_jax.data.sources.collection import Collection, Item
from con2em_jax.runtime.threads import each


class _Picture(NamedTuple):
    encoded: bytes
    digest: str
    thumbnail: bytes
    remarks: list[Remark]
    extent: Extent | None


def ingest(
    collection: Collection, items: list[list[Item]], fingerprint: str, reading: Reading, scratch: Path, workers: int
) -> Path:
    """Writes the readable images and their index beneath `scratch`. Returns the folder made."""
    classes = collection.classes(items)
    ids = {folded: index for index, folded in enumerate(classes)}
    columns: dict[str, list[list]] = collections.defaultdict(lambda: [[] for _ in items])
    unreadable: list[tuple[str, str]] = []
    cut_short: list[str] = []
    remarks: list[tuple[Place, Remark]] = []
    extents: list[tuple[Place, Extent]] = []
    thumbnails = [bytearray() for _ in items]

    def examples(domain: int) -> builder.Examples:
        name, members = collection.domains[domain], items[domain]
        pictures = each(functools.partial(_read, reading=reading), members, f"Preparing {name}", workers)
        for item, picture in zip(members, pictures, strict=True):
            if isinstance(picture, str):
                unreadable.append((item.path, picture))
                continue
            label = ids[item.label.casefold()]
            row = {"paths": item.path, "labels": label, "groups": item.group.casefold(), "digests": picture.digest}
            for column, value in row.items():
                columns[column][domain].append(value)
            place = domain, len(columns["paths"][domain]) - 1
            if picture.extent:
                extents.append((place, picture.extent))
            for remark in picture.remarks:
                if remark.kind == "cut_short":
                    cut_short.append(item.path)
                else:
                    remarks.append((place, remark))
            thumbnails[domain].extend(picture.thumbnail)
            yield {"image": picture.encoded, "label": label}
        if not columns["paths"][domain]:
            raise UserError(
                f"None of the {len(members)} files of {name!r} can be read, such as {': '.join(unreadable[-1])}."
                " Replace them, or leave the domain out."
            )

    folder = builder.write([examples(domain) for domain in range(len(items))], len(classes), scratch)
    paths = columns["paths"]
    groups_bursts = not (collection.generated or reading.is_of_benchmark)  # a benchmark keeps the protocol's split
    index = {
        "fingerprint": fingerprint,
        "domains": collection.domains,
        "spellings": list(classes.values()),
        **columns,
        "lookalikes": [] if collection.generated else _places(similarity.lookalikes(b"".join(thumbnails)), paths),
        "site_lookalikes": [similarity.lookalikes(site) if groups_bursts else [] for site in thumbnails],
        "unreadable": unreadable,
        "cut_short": cut_short,
        "remarks": remarks,
        "extents": extents,
    }
    files.write_atomically(folder / INDEX, json.dumps(index))
    files.write_atomically(folder / THUMBNAILS, b"".join(thumbnails))
    return folder


def _read(item: Item, reading: Reading) -> _Picture | str:
    """The picture, or why there is none. What is no fact about the file is raised, since it must not be stored."""
    try:
        with item.open() as file:
            loaded = decoding.load(file, reading)
            file.seek(0)
            # A benchmark is public, and its files are smaller than a lossless copy.
            encoded = (loaded.stand_in or file.read()) if reading.is_of_benchmark else loaded.pixels_alone()
    except MissingExtraError as error:
        raise UserError(f"Cannot read {printable(item.path)}. {error}") from error
    except MemoryError:
        raise UserError(f"Out of memory while decoding {item.path}. Lower data.workers, or shrink it.") from None
    except Exception as error:
        return decoding.reason(error)
    digest, thumbnail = decoding.digest(loaded.image), similarity.thumbnail(loaded.image)
    return _Picture(encoded, digest, thumbnail, loaded.remarks, loaded.extent)


def _places(sets: list[list[int]], by_domain: list[list[str]]) -> list[list[Place]]:
    """Turns indices into all images into places."""
    starts = [0, *itertools.accumulate(map(len, by_domain))]

    def place(index: int) -> Place:
        domain = bisect.bisect(starts, index) - 1
        return domain, index - starts[domain]

    return [list(map(place, own)) for own in sets]
