"""What an adapter is. docs/test_time.md walks through one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from con2em_jax.config.setting import Setting, at_least
from con2em_jax.methods.contract import Params

# Every adapter has these settings, unless it declares them itself. They decide the stream, so `build` gets neither.
STREAM_SETTINGS = {"batch_size": Setting(64, at_least(1)), "seed": Setting(0, at_least(0))}


class Trained(NamedTuple):
    """The stored model, as an adapter is handed it.

    Attributes:
      params: its "encoder" and its "head", which has a "kernel" [F, K] and a "bias" [K].
      encode: `(params, images [n, H, W, C], live_norm=False) →` features [n, F]. With `live_norm`, batch norm uses the
        moments of these images. Gradients reach the parameters.
      classify: `(params, features [n, F]) →` logits [n, K].
    """

    params: Params
    encode: Callable[..., jax.Array]
    classify: Callable[[Params, jax.Array], jax.Array]


Step = Callable[[Any, jax.Array, jax.Array], tuple[Any, jax.Array]]  # (state, batch, key) → state, logits [n, K]


@dataclass(frozen=True)
class Adapter:
    """A way to adapt at test time. Its file holds one as `ADAPTER`.

    Attributes:
      title: its spelling in papers.
      build: `(trained, **settings) →` the first state, and the pure step that answers one batch of the stream.
      settings: what `adapt.*` holds. Floats arrive as arrays. A sweep tries those that have a `search`.
      needs_images: whether a batch holds images. If not, it holds their features [n, F], which are computed only once.
    """

    title: str
    build: Callable[..., tuple[Any, Step]]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    needs_images: bool = True

    @property
    def declared(self) -> dict[str, Setting]:
        """Its own settings, and those of the stream."""
        return STREAM_SETTINGS | dict(self.settings)
