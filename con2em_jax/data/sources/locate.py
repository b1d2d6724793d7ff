"""Finds the examples that `data.name` and `data.root` mean."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from con2em_jax.base.errors import UserError
from con2em_jax.base.text import printable, some
from con2em_jax.data.sources import catalog, first_rules, folders, generated, names, plain, spawrious, user_data, wilds
from con2em_jax.data.sources.catalog import BENCHMARKS, FROM_MNIST, OOD_TEST, OOD_VALIDATION, bare, official_metric
from con2em_jax.data.sources.examples import Collection
from con2em_jax.data.sources.options import Options, parse_targets
from con2em_jax.data.sources.plain_table import WAY_OUT


def find_collection(name: str, root: str, trial: int = 0, options: Options = Options()) -> Collection:  # noqa: B008
    """Lists the built-in digits, a benchmark, or a user's folder or label file. It opens no image."""
    if name == "digits":
        return generated.rotated_digits()
    if name not in BENCHMARKS:
        return _read(Path(root), dataclasses.replace(options, one_site=name == "site"))
    folder = Path(root) if root else catalog.default_root()
    if found := find_benchmark(name, folder, trial, as_torchvision=options.reading > 1):
        return found
    raise UserError(
        f"{BENCHMARKS[name].title} is not in {root or folder}. {how_to_get(name)}"
        " For other images, set --config.data.name=folder."
    )


def find_domain_names(data: ConfigDict, targets: Sequence[str]) -> tuple[str, ...]:
    """Returns the domains that train or test, for a sweep whose `data.test_domains` will be each of `targets`.

    A benchmark's are known without its files.
    """
    options = dataclasses.replace(Options.of(data), targets=frozenset().union(*map(parse_targets, targets)))
    if official_metric(data.name) and options.targets != {OOD_TEST}:
        raise UserError(f"{BENCHMARKS[data.name].title} has an official split. Set the sweep's targets to {OOD_TEST}.")
    if data.name in BENCHMARKS:
        return tuple(domain for domain in BENCHMARKS[data.name].domains if domain != OOD_VALIDATION)
    return find_collection(data.name, data.root, options=options).domains


def find_sites(path: Path, classes: Sequence[str], options: Options = Options()) -> Collection:  # noqa: B008
    """Lists new images for a model with these classes: one site's class folders, several sites, or a label file."""
    if not path.is_dir():
        return _read(path, dataclasses.replace(options, lone_site=path.stem.lstrip(".")), classes)
    site = None if options.layout else _folder_of_classes(path, classes)
    try:
        return _read(site or path, dataclasses.replace(options, lone_site=path.name, one_site=bool(site)), classes)
    except UserError as error:
        raise UserError(f"{error}\nThe model's classes are {printable(some(classes, 20))}.") from None


def find_benchmark(name: str, root: Path, trial: int = 0, as_torchvision: bool = True) -> Collection | None:
    """Lists the benchmark's examples, or returns None if it is not in or beneath `root`."""
    if official_metric(name):
        return wilds.find(name, root)
    if name in spawrious.TASKS:
        return spawrious.find(name, root)
    if name in FROM_MNIST:
        if not (files := generated.find_mnist(root)):
            return None
        images, digits = generated.read_mnist(files)
        if name == "colored_mnist":
            return generated.colored_mnist(images, digits, trial)
        return generated.rotated_mnist(images, digits)
    domains = find_domains(BENCHMARKS[name], root)
    return plain.scan_domains(domains, as_torchvision) if domains else None


def find_domains(benchmark: catalog.Benchmark, root: Path) -> dict[str, Path] | None:
    """Finds the domains' folders in `root` or up to two levels down, as in DomainBed's and Dassl's data folders."""
    level = [root] if root.is_dir() else []
    for _ in range(3):
        below: list[Path] = []
        for folder in sorted(level, key=lambda folder: folder.name != benchmark.folder):
            try:
                inside = {bare(path.name): path for path in folders.subfolders(folder)}
            except UserError:  # someone else's, such as lost+found
                continue
            if all(bare(domain) in inside for domain in benchmark.domains):
                return {domain: inside[bare(domain)] for domain in benchmark.domains}
            below += inside.values()
        level = below
    return None


def how_to_get(name: str) -> str:
    """Tells a user how to fetch the benchmark, or how to point to a copy."""
    benchmark = BENCHMARKS[name]
    if benchmark.official_metric:
        return (
            f'WILDS\'s package fetches it: wilds.get_dataset("{name}", download=True, root_dir=FOLDER).'
            f" Then set --config.data.root to the folder that holds {benchmark.folder}."
        )
    if name == "sviro" or name in spawrious.TASKS:
        return (
            "DomainBed's script `download` fetches it."
            f" Then set --config.data.root to the folder that holds {benchmark.folder}."
        )
    wanted = "MNIST's four files" if name in FROM_MNIST else f"the folders {', '.join(benchmark.domains)}"
    return f"Fetch it with `con2em data get {name}`, or set --config.data.root to the folder that holds {wanted}."


def _folder_of_classes(folder: Path, classes: Sequence[str]) -> Path | None:
    """Returns `folder`, or the one that it wraps, if that has a subfolder named after a class."""
    known = set(map(names.folded, classes))
    while subfolders := folders.subfolders(folder):
        below = [names.folded(subfolder.name) for subfolder in subfolders]
        are_splits = len(below) > 1 and all(map(names.split_named, below))  # though "train" may be a class too
        if known.intersection(below) and not (are_splits and not known.issuperset(below)):
            return folder
        if len(subfolders) > 1 or subfolders[0].is_symlink():
            break
        folder = subfolders[0]
    return None


def _read(path: Path, options: Options, known_classes: Sequence[str] = ()) -> Collection:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a folder of images, or a label file that lists them.")
    read = first_rules.read if options.reading == 1 else user_data.read
    try:
        return read(path, options, known_classes)
    except UserError as error:
        raise UserError(f"{error}\n{WAY_OUT}") from None
