"""The upgrade from format version 2, whose work directories kept their small files twice, in `spare-copies.zip`.

Among those was a fit's report, with pictures that the user might since have deleted. So the archive goes.
"""

import contextlib
import zipfile
from pathlib import Path

from con2em_jax.base import files
from con2em_jax.storage import layout, results
from con2em_jax.storage.damage import set_aside

NAME = "spare-copies.zip"


def copy_of(workdir: Path, name: str) -> bytes | None:
    with contextlib.suppress(Exception), zipfile.ZipFile(workdir / NAME) as archive:  # which fails in many ways
        return archive.read(name)
    return None


def put_back(workdir: Path) -> list[str]:
    """Mends the files that differ from their copies, but for the user's to edit or delete. Returns their names."""
    mended = []
    for name in (layout.CONFIG, *results.NAMES, layout.DONE, layout.DROPPED, layout.ANSWERS, layout.ESTIMATE):
        path, copy = workdir / name, copy_of(workdir, name)
        if copy is not None and not (path.is_file() and path.read_bytes() == copy):
            if path.exists():
                set_aside(path)
            files.write_atomically(path, copy)
            mended.append(name)
    if (workdir / layout.DONE).exists():
        results.mark_done(workdir)
    return mended
