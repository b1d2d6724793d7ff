"""What a method is. docs/add_a_method.md walks through one.

A method is a factory of pure functions with its own small state, as in optax. It is built from `Parts`, and knows
nothing of devices, padding or microbatches.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax

from con2em_jax.config.setting import Search, Setting
from con2em_jax.runtime import devices, programs

Params = dict[str, Any]  # "encoder" and "head", and whatever the method adds
Metrics = dict[str, jax.Array]
T = TypeVar("T")
ByDataset = Mapping[str | tuple[str, ...], Mapping[str, T]]  # data set names, then dotted keys; later entries win

# The protocol has one set of settings for photos, and one for the MNIST network.
PHOTOS = (
    *("vlcs", "pacs", "office_home", "terra_incognita", "domain_net"),
    *("camelyon17", "fmow", "iwildcam", "folder", "site", "sviro"),
    *(f"spawrious_{kind}_{level}" for kind in ("o2o", "m2m") for level in ("easy", "medium", "hard")),
)
DIGITS = ("colored_mnist", "rotated_mnist", "digits")


class Batch(NamedTuple):
    """One step's examples: B from each of N source domains. Of the images, a device holds only its share of b."""

    images: jax.Array  # [N, b, H, W, C]
    labels: jax.Array  # [N, B]
    step: jax.Array  # the updates made so far
    ids: Any = None  # [N, B], each example's number below `Parts.num_examples`, with `Method(needs_ids=True)`

    def domain(self, which: jax.Array | int) -> "Batch":
        """Returns the batch of one domain, with N = 1."""
        images, labels, ids = jax.tree.map(lambda x: x[which][None], (self.images, self.labels, self.ids))
        return Batch(images, labels, self.step, ids)

    def take(self, places: jax.Array) -> "Batch":
        """Returns the batch of these places [B′] of every domain."""
        images, labels, ids = jax.tree.map(lambda x: x[:, places], (self.whole(self.images), self.labels, self.ids))
        return Batch(self.share(images), labels, self.step, ids)

    def whole(self, values: jax.Array) -> jax.Array:
        """Gathers values of this device's images [N, b, ...] into those of the whole batch [N, B, ...]."""
        return devices.gather(values, self.labels.shape[1], axis=1)

    def share(self, values: jax.Array) -> jax.Array:
        """Takes this device's part [N, b, ...] of the whole batch's values [N, B, ...]."""
        return devices.local_share(values, axis=1)


class Learned(NamedTuple):
    """All that an update changes."""

    params: Params
    opt_state: dict[str, Any]  # an optimizer state for each entry of `params`
    state: Any  # the method's own: for Con2EM, the bank


class Rule(NamedTuple):
    """A method's three pure functions. Draws are made apart from the update, so that a test can supply them."""

    init: Callable[[Params, jax.Array], Learned]  # (the encoder's and head's parameters, key)
    update: Callable[[Learned, Batch, Any], tuple[Learned, Metrics]]  # (learned, batch, draws); the metrics have "loss"
    draw: Callable[[jax.Array, Batch], Any] = lambda key, batch: ()


class Query(NamedTuple):
    """The images that a method's own predictor is asked about."""

    images: jax.Array  # [n, H, W, C]
    real: jax.Array  # [n], false for the padding at the end
    encode: Callable[[jax.Array], jax.Array]  # images → features [n, F]
    batch_size: int  # B, as in training


@dataclass(frozen=True)
class Method:
    """A method and all that is declared about it. Its file holds one as `METHOD`.

    Attributes:
      title: its spelling in papers and in DomainBed's records.
      build: `(parts, **settings) → Rule`. Floats arrive as arrays, so all their values share one program. So does
        `warmup`, the name for a number of steps that a run should outlast.
      settings: what `method.*` holds.
      presets: other defaults on some data sets, for any setting.
      searches: other search distributions on some data sets, or None for a setting that is not searched there.
      min_domains: fewer source domains are refused.
      min_batch_size: a smaller B is refused.
      compares_domains: whether it has nothing to do with one source domain, which gets a warning.
      shapes_features: whether it has nothing to do with a frozen encoder, which gets a warning.
      microbatches: whether it can work with `train.microbatch`.
      needs_images: whether it can't work with `model.frozen`, where a batch's "images" are features [N, b, F]. The
        next four imply that.
      needs_stages: whether it passes the encoder `after_stage`, or calls `Parts.read_maps`.
      views: how many augmentations of each image it finds in `Parts.views`.
      extra_channels: how many channels it appends to the encoder's input.
      needs_teacher: whether it needs `Parts.teacher`, which `model.teacher` names.
      needs_ids: whether it needs `Batch.ids` and `Parts.num_examples`. Its step is then compiled for each data set.
      keeps_pretrained: whether it needs `Parts.pretrained`.
      needs_names: whether it needs `model.head=names`.
      predict: `(params, query) → logits [n, K]`, if those are not the head's on the features.
      test_batch: if a prediction depends on the other images of a query, how many a query has. They share a domain.
      revision: for a method of the catalogue, raised when a change alters what it computes, so that runs can tell.
    """

    title: str
    build: Callable[..., Rule]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    _: KW_ONLY
    presets: ByDataset[Any] = field(default_factory=dict)
    searches: ByDataset[Search | None] = field(default_factory=dict)
    min_domains: int = 1
    min_batch_size: int = 1
    compares_domains: bool = False
    shapes_features: bool = False
    microbatches: bool = True
    needs_images: bool = False
    needs_stages: bool = False
    views: int = 1
    extra_channels: int = 0
    needs_teacher: bool = False
    needs_ids: bool = False
    keeps_pretrained: bool = False
    needs_names: bool = False
    predict: Callable[[Params, Query], jax.Array] | None = None
    test_batch: int = 0
    revision: int = 1

    def defaults_on(self, dataset: str) -> dict[str, Any]:
        """Returns what the method sets on a data set, by dotted key."""
        defaults = {f"method.{key}": setting.default for key, setting in self.settings.items()}
        return defaults | on_dataset(dataset, self.presets)

    def bind(self, settings: Mapping[str, Any]) -> tuple[Callable[..., Rule], dict[str, Any]]:
        """Returns `build` with the settings that shape its program, and the numbers that it is to get as arrays."""
        numbers = {key: value for key, value in settings.items() if isinstance(value, float) or key == "warmup"}
        return programs.Partial(self.build, **{key: settings[key] for key in settings.keys() - numbers}), numbers

    def searches_on(self, dataset: str) -> dict[str, Search | None]:
        """Returns how the method's settings are searched on a data set, and any others that it searches its way."""
        searches = {f"method.{key}": setting.search for key, setting in self.settings.items()}
        return searches | on_dataset(dataset, self.searches)


def on_dataset(dataset: str, table: ByDataset[T]) -> dict[str, T]:
    """Returns the table's entries for one data set, of which the later ones win."""
    entries = (entry for names, entry in table.items() if dataset in ([names] if isinstance(names, str) else names))
    return {key: value for entry in entries for key, value in entry.items()}
