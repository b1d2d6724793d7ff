"""Says what a CPU's ResNet-50 update in bfloat16 spends its time on: python -m benchmarks.profile"""

import collections
import gzip
import json
import re
import tempfile
from pathlib import Path

import jax

from benchmarks import ours

_UPDATES = 5
_INSTRUCTION = re.compile(r"(ynn_fusion|dot_general|\w+_fusion|wrapped_\w+)[.\d]*(\.clone)?")


def main() -> None:
    update = ours.update("resnet50", size=224, images=12, dtype="bfloat16")
    for _ in range(_UPDATES):  # until the allocator has its memory
        update()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_UPDATES):
                update()
        events = json.loads(gzip.decompress(next(Path(folder).rglob("*.trace.json.gz")).read_bytes()))["traceEvents"]

    seconds: dict[str, float] = collections.defaultdict(float)
    for event in events:
        if event.get("ph") == "X" and _INSTRUCTION.fullmatch(event["name"]):
            seconds[_kind(event["name"])] += event["dur"] / 1e6 / _UPDATES
    for kind, time in sorted(seconds.items(), key=lambda item: -item[1]):
        print(f"{time:.2f} s  {time / sum(seconds.values()):4.0%}  {kind}")


def _kind(instruction: str) -> str:
    if instruction.startswith(("ynn_fusion", "dot_general")):
        return "products and sums in XLA's libraries"
    return "conversions between the two types" if "convert" in instruction else "other loops"


if __name__ == "__main__":
    main()
