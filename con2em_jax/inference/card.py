"""An export's model card: its classes, figures, promise and limits. It names no site, file or person."""

import re
from collections.abc import Mapping
from typing import Any

from con2em_jax.base.text import printable
from con2em_jax.inference.model import Model

CARD = "model_card.md"


def card(model: Model, figures: Mapping[str, Any]) -> bytes:
    """Returns the card of a model. `figures` are those of its `Origin`."""
    encoder, size = model.network.encoder, model.network.image_size
    made = f"Its encoder is {_as_text(encoder.name)}, in {encoder.precision}. " if encoder.family else ""
    limits = [
        "It gives one of its classes to any picture."
        + (" The output `unknown` is above 1 for one that is unlike its training pictures." if model.cells else ""),
        "Its figures hold for pictures like those that they were measured on. A new camera, site or class voids them.",
    ]
    if not model.cells:
        limits.append("Its probabilities are not calibrated.")
    if model.catch:
        limits.append(
            f"Its probabilities lean towards {_as_text(model.catch.name)}, so that fewer of those are missed."
        )
    sections = {
        "Classes": [f"{index}. {_as_text(name)}" for index, name in enumerate(model.classes)],
        "Figures": [f"- {_as_text(claim)}" for claim in figures.get("claims", ["None is stored with this model."])],
        "Limits": [f"- {limit}" for limit in limits],
    }
    opening = f"An image classifier from con2em-jax. {made}It takes whole pictures at {size} × {size} pixels."
    blocks = ["# Model card", opening, *(f"## {title}\n\n" + "\n".join(lines) for title, lines in sections.items())]
    return ("\n\n".join(blocks) + "\n").encode()


def _as_text(text: str) -> str:
    """Keeps Markdown from reading a name as a link, a tag or emphasis."""
    return re.sub(r"([\\*_\[\]<>&#|~])", r"\\\1", printable(text).replace("`", "'"))
