"""The tfds builder of labelled images in domains. It needs neither TensorFlow nor the network."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds


class DomainImages(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """One split for each domain, in which the images keep their order and their original bytes."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, domains: Sequence[Iterator[dict[str, Any]]], num_classes: int, data_dir: Path) -> None:
        self._domains, self._num_classes = domains, num_classes
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "label": tfds.features.ClassLabel(num_classes=self._num_classes),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {_split(index): self._generate_examples(examples) for index, examples in enumerate(self._domains)}

    def _generate_examples(self, examples: Iterator[dict[str, Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
        yield from enumerate(examples)


def write(domains: Sequence[Iterator[dict[str, Any]]], num_classes: int, data_dir: Path) -> Path:
    """Writes each domain's examples, {"image": bytes, "label": int}, beneath `data_dir`. Returns the folder made."""
    builder = DomainImages(domains, num_classes, data_dir)
    tfds.disable_progress_bar()  # ours knows the totals
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return Path(builder.data_dir)


def read(folder: Path, num_domains: int) -> list[Sequence[dict[str, Any]]]:
    """A random-access source for each domain. The images stay encoded."""
    builder = tfds.builder_from_directory(folder)
    decoders = {"image": tfds.decode.SkipDecoding()}
    return [builder.as_data_source(split=_split(index), decoders=decoders) for index in range(num_domains)]


def _split(index: int) -> str:
    return f"domain{index}"  # tfds refuses split names such as "Real World" and "all"
