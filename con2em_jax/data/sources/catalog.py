"""Names of data sets and domains: the benchmarks, what each holds, and how a copy of it is recognised."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from con2em_jax.base import files
from con2em_jax.base.errors import UserError, unknown_name

OOD_VALIDATION, OOD_TEST = "ood_val", "ood_test"  # the last two domains of a benchmark with an official split


@dataclass(frozen=True)
class Benchmark:
    """What is known of a benchmark."""

    title: str  # its spelling in papers and in DomainBed's records
    folder: str  # its name in a DomainBed or WILDS data folder
    num_classes: int
    domains: Mapping[str, int | None]  # in index order, each with its image count where that is known
    totals: tuple[int, ...] = ()  # the image counts of its releases, where those of the domains are not known
    official_metric: str = ""  # if it has an official split, the figure that selects and is reported

    def differences(self, images: Mapping[str, int], num_classes: int) -> list[str]:
        """Returns a line for each count that is not the known one."""
        lines = [
            f"{domain}: expected {expected:,} images, found {images[domain]:,}"
            for domain, expected in self.domains.items()
            if expected not in (None, images[domain])
        ]
        if self.totals and (total := sum(images.values())) not in self.totals:
            by_domain = ", ".join(f"{domain} {count:,}" for domain, count in images.items())
            lines.append(f"expected {' or '.join(f'{n:,}' for n in self.totals)} images, found {total:,}: {by_domain}")
        if num_classes != self.num_classes:
            lines.append(f"expected {self.num_classes} classes, found {num_classes}")
        return lines


def _of_wilds(
    title: str, folder: str, num_classes: int, sources: list[str], sizes: tuple[int, int, int], metric: str
) -> Benchmark:
    """`sizes` are those of the training, validation and test splits, from Koh et al., arXiv 2012.07421."""
    domains = {**dict.fromkeys(sources), OOD_VALIDATION: sizes[1], OOD_TEST: sizes[2]}
    return Benchmark(title, folder, num_classes, domains, (sum(sizes),), metric)


BENCHMARKS = {
    "colored_mnist": Benchmark("ColoredMNIST", "MNIST", 2, {"+90%": 23_334, "+80%": 23_333, "-90%": 23_333}),
    "vlcs": Benchmark("VLCS", "VLCS", 5, {"Caltech101": 1_415, "LabelMe": 2_656, "SUN09": 3_282, "VOC2007": 3_376}),
    "pacs": Benchmark("PACS", "PACS", 7, {"art_painting": 2_048, "cartoon": 2_344, "photo": 1_670, "sketch": 3_929}),
    "office_home": Benchmark(
        "OfficeHome", "office_home", 65, {"Art": 2_427, "Clipart": 4_365, "Product": 4_439, "Real World": 4_357}
    ),
    "terra_incognita": Benchmark(
        "TerraIncognita",
        "terra_incognita",
        10,
        dict.fromkeys(["location_100", "location_38", "location_43", "location_46"]),
        totals=(24_788, 24_330),  # two releases of the annotations are in use
    ),
    "domain_net": Benchmark(
        "DomainNet",
        "domain_net",
        345,
        {
            "clipart": 48_129,
            "infograph": 51_605,
            "painting": 72_266,
            "quickdraw": 172_500,
            "real": 172_947,
            "sketch": 69_128,
        },
    ),
    "rotated_mnist": Benchmark(
        "RotatedMNIST", "MNIST", 10, {"0": 11_667, "15": 11_667, "30": 11_667, "45": 11_667, "60": 11_666, "75": 11_666}
    ),
    "sviro": Benchmark(
        "SVIRO",
        "sviro",
        7,
        dict.fromkeys(["aclass", "escape", "hilux", "i3", "lexus", "tesla", "tiguan", "tucson", "x5", "zoe"]),
    ),
    **{
        f"spawrious_{task.lower()}": Benchmark(
            f"Spawrious{task}", "spawrious224", 4, {"Test": None, "SC_group_1": 12_672, "SC_group_2": 12_672}
        )
        for task in ("O2O_easy", "O2O_medium", "O2O_hard", "M2M_easy", "M2M_medium", "M2M_hard")
    },
    "camelyon17": _of_wilds(
        "Camelyon17", "camelyon17_v1.0", 2, [f"hospital_{n}" for n in (0, 3, 4)], (302_436, 34_904, 85_054), "accuracy"
    ),
    "fmow": _of_wilds(
        "FMoW",
        "fmow_v1.1",
        62,
        [f"year_{n}" for n in range(2002, 2013)],
        (76_863, 19_915, 22_108),
        "worst_group_accuracy",
    ),
    "iwildcam": _of_wilds(
        "iWildCam",
        "iwildcam_v2.0",
        182,
        [f"cameras_{n}" for n in "abcd"],
        (129_809, 14_961, 42_791),
        "present_macro_f1",
    ),
}
FROM_MNIST = ("colored_mnist", "rotated_mnist")
# Data set names, and their spelling in DomainBed's records.
DATASETS = {
    "folder": "Folder",
    "site": "Site",
    "digits": "RotatedDigits",
    **{name: entry.title for name, entry in BENCHMARKS.items()},
}


def official_metric(name: str) -> str:
    """Returns the metric of a data set with an official split, by its name or title, or else an empty string."""
    return next((entry.official_metric for key, entry in BENCHMARKS.items() if name in (key, entry.title)), "")


def find_targets(names: str, domains: Sequence[str]) -> list[int]:
    """Returns the indices of `data.test_domains`, which is one name or several between commas."""
    wanted = _named(names, domains)
    if wanted == set(domains):
        raise UserError("data.test_domains names every domain. Leave at least one to train on.")
    return [index for index, domain in enumerate(domains) if domain in wanted]


def all_but(sources: str, domains: Sequence[str]) -> str:
    """Returns the `data.test_domains` that leave only these `data.train_domains` to train on."""
    wanted = _named(sources, domains)
    return ",".join(domain for domain in domains if domain not in wanted)


def _named(names: str, domains: Sequence[str]) -> set[str]:
    names = unicodedata.normalize("NFC", names)
    wanted = [names] if names in domains else [name.strip() for name in names.split(",") if name.strip()]
    for name in wanted:
        if name not in domains:
            raise unknown_name("domain", name, domains)
    return set(wanted)


def default_root() -> Path:
    """Returns where `con2em data get` puts the benchmarks, and where a run without `data.root` looks for them."""
    return files.cache_home() / "benchmarks"


def bare(name: str) -> str:
    """Returns what `Real World`, `Real_World`, `RealWorld` and `real_world` have in common."""
    return re.sub(r"[ _-]", "", name).casefold()
