"""The samples as Markdown tables. A figure is a median, with the least and the greatest sample in brackets."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.measure import PIPELINE_BATCHES, PROBLEMS, SHAPES, Samples

NAMES = {"resnet50": "ResNet-50, 12 × 224 px", "resnet18": "ResNet-18, 48 × 112 px"}
TARGETS = {("resnet50", "default"): 1.3, ("resnet50", "channels-last"): 1.0, ("resnet18", "default"): 1.0}


def render(samples: Samples) -> str:
    tables = [
        (["work", "ours", "compared with", "result", "target"], _targets(samples)),
        (
            ["work", "ours in bfloat16", "PyTorch with our allocator settings", "the same, channels-last"],
            _extras(samples),
        ),
    ]
    lines = []
    for header, rows in tables:
        if body := list(rows):
            lines += [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body]] + [""]
    return "\n".join(lines)


def _targets(samples: Samples) -> Iterator[list[str]]:
    for key, title, backbone in _networks(samples):
        for layout in ("default", "channels-last"):
            ours, peer = samples[f"{key}/ours"], samples[f"{key}/{layout}"]
            label = "PyTorch" if layout == "default" else layout
            yield [
                title,
                _figure(ours),
                f"{label}: {_figure(peer)}",
                *_speed(peer, ours, TARGETS.get((backbone, layout))),
            ]

    for name in (name for name in PROBLEMS if f"time {name}/erm" in samples):
        for kind, unit, scale in [("time", "s", 1), ("flops", "GFLOP", 1e-9)]:
            con2em, erm = ([scale * value for value in samples[f"{kind} {name}/{m}"]] for m in ("con2em", "erm"))
            more = statistics.median(con2em) / statistics.median(erm) - 1
            figures = [_figure(con2em, unit), f"ERM: {_figure(erm, unit)}"]
            yield [f"Con2EM's update, {name}", *figures, f"{more:+.1%}", _verdict("+3%", more <= 0.03)]

    for workers in (count for count in (1, 2, 4, 8) if f"workers {count}/ours" in samples):
        ours, peer = (
            [96 * PIPELINE_BATCHES / s for s in samples[f"workers {workers}/{side}"]] for side in ("ours", "default")
        )
        figures = [_figure(ours, "images/s"), f"torchvision: {_figure(peer, 'images/s')}"]
        yield [
            f"Input, {workers} core{'s' * (workers > 1)}",
            *figures,
            *_speed(ours, peer, 3.0 if workers == 1 else None),
        ]

    if ours := samples.get("run/ours", []):
        peer = samples["run/default"]
        yield ["A whole `pacs_cpu` run", _figure(ours), f"PyTorch: {_figure(peer)}", *_speed(peer, ours, 1.1)]
    if warm := samples.get("start/warm"):
        verdict = _verdict("10 s", statistics.median(warm) < 10)
        yield [
            "A second run, to its first update",
            _figure(warm),
            f"the first: {_figure(samples['start/cold'])}",
            "",
            verdict,
        ]
    if peak := samples.get("memory/peak"):
        yield [
            "Con2EM-L's peak memory, microbatch 24",
            _figure([peak[0] / 1e9], "GB"),
            "",
            "",
            _verdict("8 GB", peak[0] < 8e9),
        ]


def _extras(samples: Samples) -> Iterator[list[str]]:
    for key, title, _ in _networks(samples):
        yield [
            title,
            *(_figure(samples[f"{key}/{side}"]) for side in ("bfloat16", "default, tuned", "channels-last, tuned")),
        ]


def _networks(samples: Samples) -> Iterator[tuple[str, str, str]]:
    for work in ("update", "forward"):
        for backbone in (name for name in SHAPES if f"{work} {name}/ours" in samples):
            yield f"{work} {backbone}", f"{work.capitalize()}, {NAMES[backbone]}", backbone


def _speed(numerator: Sequence[float], denominator: Sequence[float], target: float | None) -> list[str]:
    ratio = statistics.median(numerator) / statistics.median(denominator)
    return [f"{ratio:.2f}×", _verdict(f"{target}×", ratio >= target) if target else ""]


def _verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


def _figure(values: Sequence[float], unit: str = "s") -> str:
    def number(value: float) -> str:
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"

    spread = f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else ""
    return f"{number(statistics.median(values))} {unit}{spread}"
