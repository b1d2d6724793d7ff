"""Reads a user's files as `data.reading=1` does, which a stored run keeps so that it resumes on the same examples.

The top folders are sites whatever their names, and spacing tells names apart. In a manifest only the columns path,
domain, label and group count.
"""

from collections.abc import Sequence
from pathlib import Path

from con2em_jax.base.errors import UserError
from con2em_jax.data.sources import columns, listed, names, plain, tfds_folder, user_data
from con2em_jax.data.sources.collecting import note_merged
from con2em_jax.data.sources.examples import Collection, of_files
from con2em_jax.data.sources.label_reader import LabelFileReader
from con2em_jax.data.sources.label_table import LabelTable
from con2em_jax.data.sources.options import Options


def read(path: Path, options: Options, known_classes: Sequence[str]) -> Collection:
    """Reads a label file, a tfds data set or a folder."""
    if options.are_given:
        raise UserError(
            "With data.reading=1, which the runs of release 0.1 keep, there is no --layout, --columns or"
            " data.given_split. Leave them out, or choose a new --workdir."
        )
    if path.is_file():
        examples, account = listed.list_label_file(path, options, _FirstLabelFileReader)
        sites = {name: spelt[0] for spelt in names.spellings(example.site for example in examples) for name in spelt}
        note_merged("site", sites, account)
        return of_files([example._replace(site=sites[example.site], split="") for example in examples], account)
    if tfds_folder.find(path):
        return user_data.read(path, options, known_classes)
    return plain.scan_domains({options.lone_site: path}) if options.one_site else plain.scan(path)


class _FirstLabelFileReader(LabelFileReader):
    """Takes a manifest's columns and labels at their word."""

    def guessed_roles(self, table: LabelTable) -> list[str]:
        return [] if columns.is_manifest(table) else super().guessed_roles(table)

    def joined_labels(self, labels: set[str]) -> set[str]:
        return set()

    def note_no_sites(self) -> None:
        """Says nothing, since the flags that would name the sites are refused."""
