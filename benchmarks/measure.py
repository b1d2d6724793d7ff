"""The measurements. Each returns its samples by name, taken in turns so that the machine's moods hit all alike."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.scale import enlarge
from benchmarks.worker import REPOSITORY, Worker
from con2em_jax.data.sources.catalog import BENCHMARKS

Samples = dict[str, list[float]]
SHAPES = {"resnet50": {"size": 224, "images": 12}, "resnet18": {"size": 112, "images": 48}}
ENCODERS = {"DINOv2-small": "facebook/dinov2-small", "SigLIP B/16": "google/siglip-base-patch16-224"}
ENCODED_IMAGES = 16  # in batches of eight
PROBLEMS = {"PACS": (3, 7), "OfficeHome": (3, 65), "DomainNet": (5, 345)}  # source domains, classes
WORKERS = (1, 2, 4, 8, 16)
PIPELINE_BATCHES, PEER_BATCHES = 24, 2  # of 96 images
# What `con2em_jax.runtime.allocator` sets for us. PyTorch gains from it too, so that is measured as well.
KEEP_FREED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class Bench:
    """The two sides of the benchmark. Each of its parts is a method."""

    pacs: str
    torch_python: str
    most_rounds: int = 0

    def ours(self, **options: Any) -> Worker:
        return Worker(sys.executable, "ours", **options)

    def peer(self, **options: Any) -> Worker:
        return Worker(self.torch_python, "peer", **options)

    def networks(self) -> Samples:
        """Times an update and a forward pass."""
        samples: Samples = {}
        with self.ours() as ours, self.peer() as peer, self.peer(env=KEEP_FREED) as tuned:
            for work in ("update", "forward"):
                for backbone, shape in SHAPES.items():
                    timed = functools.partial(_timer, work=work, backbone=backbone, **shape)
                    sides = {"ours": timed(ours), "bfloat16": timed(ours, dtype="bfloat16")}
                    for layout in ("default", "channels-last"):
                        sides |= {layout: timed(peer, layout=layout), f"{layout}, tuned": timed(tuned, layout=layout)}
                    sides["autocast"] = timed(peer, layout="channels-last", dtype="bfloat16")
                    sides["autocast, tuned"] = timed(tuned, layout="channels-last", dtype="bfloat16")
                    samples |= self._in_turns(f"{work} {backbone}", sides, rounds=7)
        return samples

    def encoding(self) -> Samples:
        """Times the encoding of `ENCODED_IMAGES` with each of the transformers."""
        samples: Samples = {}
        with self.ours() as ours, self.peer(env=KEEP_FREED) as peer, Worker(sys.executable, "runtime") as runtime:
            for name, weights in ENCODERS.items():
                timed = functools.partial(_timer, work="encode", weights=weights, images=ENCODED_IMAGES)
                sides = {f"ours, {dtype}": timed(ours, dtype=dtype) for dtype in ("int8", "bfloat16", "float32")}
                sides |= {f"transformers, {dtype}": timed(peer, dtype=dtype) for dtype in ("bfloat16", "float32")}
                sides["onnxruntime, int8"] = timed(runtime)
                samples |= self._in_turns(f"encode {name}", sides, rounds=7)
        return samples

    def overhead(self) -> Samples:
        """Times Con2EM's update and ERM's, and counts their FLOPs.

        Noise between long updates exceeds their difference. But Con2EM's extra work doesn't depend on the image size,
        so it is also timed at 8 pixels, where the encoder costs little.
        """
        samples: Samples = {}
        for name, (domains, classes) in PROBLEMS.items():
            shape = {
                "backbone": "resnet50",
                "size": 224,
                "images": 32 * domains,
                "domains": domains,
                "classes": classes,
            }
            with self.ours() as ours:

                def timed(method: str) -> float:
                    seconds, flops = ours.run("update", method=method, **shape)  # noqa: B023
                    samples[f"flops {name}/{method}"] = [flops]  # noqa: B023
                    return seconds

                sides = {method: functools.partial(timed, method) for method in ("con2em", "erm")}
                samples |= self._in_turns(f"time {name}", sides, rounds=3)
                tiny = {method: _timer(ours, "update", method=method, **shape | {"size": 8}) for method in sides}
                samples |= self._in_turns(f"tiny {name}", tiny, rounds=9)
        return samples

    def pipeline(self) -> Samples:
        """Times the delivery of `PIPELINE_BATCHES` of PACS after a first pass, with as many cores as workers."""
        samples: Samples = {}
        for workers in (count for count in WORKERS if count <= len(os.sched_getaffinity(0))):
            timed = functools.partial(
                _timer, work="pipeline", root=self.pacs, workers=workers, batches=PIPELINE_BATCHES
            )
            with self.ours(cores=workers) as ours, self.peer(cores=workers) as peer:
                sides = {
                    "ours": timed(ours),
                    "host": timed(ours, host_only=True),
                    "default": timed(peer, batches=PEER_BATCHES),
                }
                samples |= self._in_turns(f"workers {workers}", sides, rounds=5)
        return samples

    def originals(self) -> Samples:
        """Times `PEER_BATCHES` on one core, of a benchmark of 5-megapixel photos: shrunk, and as they are."""
        with tempfile.TemporaryDirectory() as scratch:
            enlarge(Path(self.pacs), Path(scratch, "VLCS"), 80, (2592, 1944), list(BENCHMARKS["vlcs"].domains))
            with self.ours(cores=1, env={"XDG_CACHE_HOME": scratch}) as ours:
                timed = functools.partial(
                    _timer, ours, "pipeline", name="vlcs", root=scratch, workers=1, batches=PEER_BATCHES
                )
                shrunk = {"data.shrink_benchmark": True}
                sides = {
                    "shrunk": timed(settings=shrunk),
                    "shrunk, not kept": timed(settings=shrunk | {"data.memory_gb": 0}),
                    "whole": timed(settings={"data.memory_gb": 0}),
                }
                return self._in_turns("originals", sides, rounds=3)

    def run(self) -> Samples:
        """Times ERM on `pacs_cpu`, from command to summary. Ours compiles from scratch each time."""
        with self.ours() as ours:
            ours.run("pipeline", root=self.pacs, workers=1, batches=1)  # prepares the data

        def whole(command: Callable[[str], list[str]]) -> float:
            with tempfile.TemporaryDirectory() as scratch:
                start, env = time.perf_counter(), {**os.environ, "JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}
                subprocess.run(command(f"{scratch}/run"), cwd=REPOSITORY, env=env, check=True, stdout=sys.stderr)
                seconds = time.perf_counter() - start
                print(Path(scratch, "run/summary.json").read_text(), file=sys.stderr)
                return seconds

        def peer(steps: int, workers: int) -> float:
            script = [self.torch_python, "-m", "benchmarks.peer", self.pacs]
            return whole(lambda workdir: [*script, workdir, f"--steps={steps}", f"--workers={workers}"])

        # The peer gets whichever suits it: loading between steps, or in processes of its own.
        workers = min((0, min(len(os.sched_getaffinity(0)), 8)), key=functools.partial(peer, 30))
        sides = {
            "ours": lambda: whole(lambda workdir: self._train("pacs_cpu:erm", workdir)),
            "default": lambda: peer(300, workers),
        }
        return self._in_turns("run", sides, rounds=2) | {"run/peer workers": [workers]}

    def start(self) -> Samples:
        """Times `pacs_cpu` until its first update is logged. Each run has a new seed and rate."""
        seconds = []
        with tempfile.TemporaryDirectory() as scratch:
            for seed in range(4):
                workdir, start = Path(scratch, str(seed)), time.perf_counter()
                settings = {"seed": seed, "train.learning_rate": 1e-4 * (1 + seed), "train.log_every": 1}
                command = self._train("pacs_cpu", str(workdir), settings)
                env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}
                with subprocess.Popen(command, cwd=REPOSITORY, env=env) as process, contextlib.ExitStack() as stack:
                    stack.callback(process.kill)
                    while not any(b"train/loss" in file.read_bytes() for file in workdir.glob("events.*")):
                        if process.poll() is not None:
                            sys.exit("The run ended before its first update.")
                        time.sleep(0.05)
                    seconds.append(time.perf_counter() - start)
        return {"start/cold": seconds[:1], "start/warm": seconds[1:]}

    def memory(self) -> Samples:
        """Finds the peak memory of Con2EM-L in microbatches. A few images a class keep evaluation short."""
        with tempfile.TemporaryDirectory() as scratch:
            for folder in Path(self.pacs).glob("*/*/"):
                for file in sorted(folder.iterdir())[:10]:
                    link = Path(scratch, "few", file.relative_to(self.pacs))
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file)
            settings = {"data.root": f"{scratch}/few", "data.cache_dir": f"{scratch}/cache", "train.steps": 2}
            settings |= {"model.weights": "timm/resnet50.a1_in1k", "train.microbatch": 24}
            command = self._train("pacs:con2em_l", f"{scratch}/run", settings)
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=REPOSITORY, stdout=sys.stderr).pid, 0)
        if status:
            sys.exit("Con2EM-L failed.")
        return {"memory/peak": [usage.ru_maxrss * 1024]}

    def _in_turns(self, prefix: str, sides: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
        rounds = min(rounds, self.most_rounds or rounds)
        samples: Samples = {f"{prefix}/{name}": [] for name in sides}
        for index in range(rounds):
            print(f"{prefix}: round {index + 1} of {rounds}", file=sys.stderr)
            for name in reversed(list(sides)) if index % 2 else sides:
                samples[f"{prefix}/{name}"].append(round(sides[name](), 4))
        return samples

    def _train(self, config: str, workdir: str, settings: Mapping[str, Any] | None = None) -> list[str]:
        flags = [f"--config.{key}={value}" for key, value in {"data.root": self.pacs, **(settings or {})}.items()]
        return [sys.executable, "train.py", f"--config={config}", f"--workdir={workdir}", *flags]


def _timer(worker: Worker, work: str, **arguments: Any) -> Callable[[], float]:
    return lambda: worker.run(work, **arguments)[0]
