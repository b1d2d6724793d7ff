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
    return "\n".join([*lines, "† Single rounds fell on both sides of the target."])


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
        con2em, erm = (samples[f"time {name}/{method}"] for method in ("con2em", "erm"))
        more, unclear = _ratio(con2em, erm, 1.03)
        result = [f"{more - 1:+.1%}", _verdict("+3%", more <= 1.03, unclear)]
        yield [f"Con2EM's update, {name}", _figure(con2em), f"ERM: {_figure(erm)}", *result]

        with_it, without = (samples[f"tiny {name}/{method}"] for method in ("con2em", "erm"))
        share = (statistics.median(with_it) - statistics.median(without)) / statistics.median(erm)
        result = [f"{share:+.1%} of a full update", _verdict("+3%", share <= 0.03)]
        yield ["… at 8 px", _figure(with_it), f"ERM: {_figure(without)}", *result]

        con2em, erm = ([samples[f"flops {name}/{method}"][0] / 1e9] for method in ("con2em", "erm"))
        result = [f"{con2em[0] / erm[0] - 1:+.1%}", _verdict("+3%", con2em[0] <= 1.03 * erm[0])]
        yield ["… compiled FLOPs", _figure(con2em, "G"), f"ERM: {_figure(erm, 'G')}", *result]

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
    ratio, unclear = _ratio(numerator, denominator, target or 0)
    return [f"{ratio:.2f}×", _verdict(f"{target}×", ratio >= target, unclear) if target else ""]


def _ratio(numerator: Sequence[float], denominator: Sequence[float], target: float) -> tuple[float, bool]:
    """The ratio of the medians, and whether single rounds fell on both sides of the target."""
    rounds = [above / below for above, below in zip(numerator, denominator, strict=True)]
    return statistics.median(numerator) / statistics.median(denominator), min(rounds) < target < max(rounds)


def _verdict(target: str, met: bool, unclear: bool = False) -> str:
    return f"{target}, {'met' if met else '**missed**'}{'†' * unclear}"


def _figure(values: Sequence[float], unit: str = "s") -> str:
    def number(value: float) -> str:
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"

    spread = f" ({number(min(values))}–{number(max(values))})" if len(values) > 1 else ""
    return f"{number(statistics.median(values))} {unit}{spread}"
