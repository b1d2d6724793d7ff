"""Finds the groups that no column names: a patient in a path or a DICOM header, or copies under one stem."""

import collections
import contextlib
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from con2em_jax.data.images import formats
from con2em_jax.data.sources import folders
from con2em_jax.data.sources.examples import Account, Example, open_file

_PATIENT = re.compile(r"(?<![a-z])(?:patient|subject|person|case|slide|lesion|pat|subj|sub)[ _-]?(?:id[ _-]?)?\d+")
_SIDE = re.compile(r"[ _-](?:left|right)$")  # a patient's two eyes, whose labels may differ
_CHANGE = r"(?:aug(?:mented)?|[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?|crop(?:ped)?|copy)[ _-]?\d*"
_COPY = re.compile(rf"\.rf\.[0-9a-f]{{16,}}$|(?:[ _-]+{_CHANGE})+$|^{_CHANGE}[ _-]")  # the first is Roboflow's


def grouped(examples: Sequence[Example], account: Account) -> list[Example]:
    """Gives the examples groups by the first kind of evidence that joins any two, and tells `account` which."""
    finders = {"the patients in their paths": _in_path, "DICOM's PatientID": _in_header, "their names' stems": _by_stem}
    for evidence, find in finders.items():
        keys = [key and f"{example.site}/{key}" for example, key in zip(examples, find(examples), strict=True)]
        sizes, sites = collections.Counter(filter(None, keys)), {example.site for example in examples}
        if len(sizes) > len(sites) and max(sizes.values()) > 1:  # an anonymiser may have given all one name
            account.notes.append(f"Pictures are grouped by {evidence}. To split them singly, add --columns=group=")
            return [example._replace(group=key) for example, key in zip(examples, keys, strict=True)]
    return list(examples)


def _in_path(examples: Sequence[Example]) -> list[str]:
    def patient(example: Example) -> str:
        parts = [part for part in example.path.split("/") if part not in (example.site, example.label)]
        return found[0] if (found := _PATIENT.search("/".join(parts).casefold())) else ""

    return list(map(patient, examples))


def _in_header(examples: Sequence[Example]) -> list[str]:
    """The number is hashed, since the cache and the reports keep no tag."""

    def patient(example: Example) -> str:
        if example.file and not example.file.lower().endswith(folders.PHOTO_SUFFIXES):
            # A file that can't be read is named when it is decoded.
            with contextlib.suppress(Exception), open_file(Path(example.file)) as file:
                if number := formats.patient_of(file):
                    return f"patient {hashlib.sha256(number.encode()).hexdigest()[:12]}"
        return ""

    return list(map(patient, examples))


def _by_stem(examples: Sequence[Example]) -> list[str]:
    stems = [PurePosixPath(example.path).stem.casefold() for example in examples]
    keys = [
        _SIDE.sub("", stem) if _SIDE.search(stem) else f"{example.label}/{_COPY.sub('', stem)}"
        for example, stem in zip(examples, stems, strict=True)
    ]
    sizes = collections.Counter(keys)
    is_marked = any(
        sizes[key] > 1 and (_SIDE.search(stem) or _COPY.search(stem)) for key, stem in zip(keys, stems, strict=True)
    )
    return keys if is_marked else [""] * len(keys)
