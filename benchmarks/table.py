"""The samples as Markdown tables. A figure is a median, with the least and the greatest sample in brackets."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.measure import (
    ENCODED_IMAGES,
    ENCODERS,
    PEER_BATCHES,
    PIPELINE_BATCHES,
    PROBLEMS,
    SHAPES,
    WORKERS,
    Samples,
)

NAMES = {"resnet50": "ResNet-50, 12 × 224 px", "resnet18": "ResNet-18, 48 × 112 px"}
SIDES = {
    "ours": "ours",
    "bfloat16": "ours, bfloat16",
    "default": "PyTorch",
    "channels-last": "PyTorch, channels-last",
    "default, tuned": "PyTorch, our allocator settings",
    "channels-last, tuned": "PyTorch, both",
    "autocast": "PyTorch, channels-last, autocast",
    "autocast, tuned": "PyTorch, all three",
}
Rows = Iterator[list[str]]


def render(samples: Samples) -> str:
    """Returns each table for which there are samples."""
    blocks = []
    for table in (_networks, _encoding, _overhead, _input, _others):
        header, *rows = table(samples)
        if rows:
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]))
    return "\n\n".join(blocks)


def _networks(samples: Samples) -> Rows:
    works = {f"{work} {name}": f"{work}, {NAMES[name]}" for work in ("update", "forward") for name in SHAPES}
    yield ["seconds", *works.values()]
    for side, title in SIDES.items():
        if all(f"{work}/{side}" in samples for work in works):
            yield [title, *(_figure(samples[f"{work}/{side}"]) for work in works)]


def _encoding(samples: Samples) -> Rows:
    yield ["images a second, at 224 px", *ENCODERS]
    for side in dict.fromkeys(key.rpartition("/")[2] for key in samples if key.startswith("encode ")):
        if all(times := [samples.get(f"encode {name}/{side}", []) for name in ENCODERS]):
            yield [side, *(_figure([ENCODED_IMAGES / seconds for seconds in rounds]) for rounds in times)]


def _overhead(samples: Samples) -> Rows:
    yield ["ResNet-50 on", "ERM's update, s", "Con2EM's", "Con2EM's extra time at 8 px", "extra FLOPs"]
    for name in (name for name in PROBLEMS if f"time {name}/erm" in samples):
        erm, con2em = (samples[f"time {name}/{method}"] for method in ("erm", "con2em"))
        extra = statistics.median(samples[f"tiny {name}/con2em"]) - statistics.median(samples[f"tiny {name}/erm"])
        flops = samples[f"flops {name}/con2em"][0] / samples[f"flops {name}/erm"][0] - 1
        yield [
            name,
            _figure(erm),
            _figure(con2em),
            f"{extra / statistics.median(erm):+.1%} of an update",
            f"{flops:+.1%}",
        ]


def _input(samples: Samples) -> Rows:
    yield ["input at 224 px", "images a second"]
    rows = []
    for workers in WORKERS:
        cores = f"PACS on {workers} core{'s' if workers > 1 else ''}"
        rows += [
            (cores, f"workers {workers}/ours", PIPELINE_BATCHES),
            ("… the host's part alone, as with a GPU", f"workers {workers}/host", PIPELINE_BATCHES),
            ("… torchvision, with its colour jitter", f"workers {workers}/default", PEER_BATCHES),
        ]
    rows += [
        ("5-megapixel photos on 1 core", "originals/whole", PEER_BATCHES),
        ("… with `data.shrink_benchmark`", "originals/shrunk", PEER_BATCHES),
        ("… and none kept in memory", "originals/shrunk, not kept", PEER_BATCHES),
    ]
    for title, key, batches in rows:
        if key in samples:
            yield [title, _figure([96 * batches / seconds for seconds in samples[key]])]


def _others(samples: Samples) -> Rows:
    yield ["work", "result"]
    for title, key, unit, scale in [
        ("A whole `pacs_cpu` run", "run/ours", "s", 1),
        ("… in PyTorch", "run/default", "s", 1),
        ("To the first update of `pacs_cpu`, compiling it", "start/cold", "s", 1),
        ("… in a second run", "start/warm", "s", 1),
        ("Con2EM-L's peak memory, microbatch 24", "memory/peak", "GB", 1e9),
    ]:
        if key in samples:
            yield [title, f"{_figure([value / scale for value in samples[key]])} {unit}"]


def _figure(values: Sequence[float]) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"

    spread = f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else ""
    return number(statistics.median(values)) + spread
