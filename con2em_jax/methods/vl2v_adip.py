"""VL2V-ADiP: align the features with a vision-language teacher's, distil it, and predict by the classes' names.

Addepalli, Asokan, Sharma and Babu, Leveraging Vision-Language Models for Improving Domain Generalization in Image
Classification, arXiv 2310.08255.

A linear layer projects the features z to p. With the teacher's features v of the image, and t_y of its class's name,

    L = −mean[λ·cos(p, v) + (1 − λ)·cos(p, t_y)].

In the warm-up only the projection learns, and after it only the encoder. The answer is the class with the largest
cos(p, t_k). That is an affine head on z, which each step writes out, so the model needs no teacher to predict.

The paper gives each stage a run of its own, with SWAD. Here they share one run, and the warm-up's length is ours.
"""

from typing import Any

import jax
import jax.numpy as jnp

from con2em_jax import Batch, Learned, Method, Parts, Rule, Setting
from con2em_jax.methods.kit import Metrics, Params, affine, at_least, between, init_affine, unit


def vl2v_adip(parts: Parts, lam: jax.Array, warmup: jax.Array) -> Rule:
    """Builds the rule. `lam` is λ."""
    names = parts.teacher.names  # [K, T], each as long as the teacher's logit scale

    def init(params: Params, key: jax.Array) -> Learned:
        return parts.start(params | {"projection": init_affine(key, parts.num_features, parts.teacher.num_features)})

    def update(learned: Learned, batch: Batch, draws: Any) -> tuple[Learned, Metrics]:
        wanted = lam * unit(parts.teacher.features(batch)) + (1 - lam) * unit(names)[batch.labels]  # [N, B, T]

        def loss(params: Params) -> tuple[jax.Array, jax.Array]:
            projected = affine(params["projection"], parts.encode(params, batch))
            return -(unit(projected) * wanted).sum(axis=-1).mean(), jnp.linalg.norm(projected, axis=-1).mean()

        def move(part: str) -> Any:
            (value, length), gradients = parts.grad(loss, of=[part], has_aux=True)(learned.params)
            return parts.descend(learned, gradients), value, length

        moved, value, length = jax.lax.cond(batch.step < warmup, lambda: move("projection"), lambda: move("encoder"))
        # The batch's mean ‖p‖ stands in for each image's, which changes the confidence a little and the answer never.
        head = jax.tree.map(lambda x: jnp.inner(x, names, precision="highest") / length, moved.params["projection"])
        return moved._replace(params=moved.params | {"head": head}), {"loss": value}

    return Rule(init, update)


METHOD = Method(
    "VL2V_ADiP",
    vl2v_adip,
    {"lam": Setting(0.5, between(0, 1)), "warmup": Setting(2500, at_least(0))},
    needs_teacher=True,
)
