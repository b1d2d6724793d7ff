"""Con2EM and Con2EM-L as methods. The mathematics is in `con2em_jax.con2em`.

Cao and Chen, Guidance Not Obstruction: A Conjugate Consistent Enhanced Strategy for Domain Generalization,
arXiv 2412.10089.
"""

import dataclasses
import functools
from typing import Any

import jax

import con2em_jax.con2em
from con2em_jax.con2em.bank import Bank
from con2em_jax.con2em.loss import Con2EM, Draws
from con2em_jax.methods.contract import Batch, Method, Params, Parts, Rule, minimise
from con2em_jax.settings import Setting, above, at_least, between


def con2em(parts: Parts, **settings: Any) -> Rule:
    module = Con2EM(parts.num_domains, parts.num_classes, parts.num_features, **settings)

    def init(key: jax.Array) -> tuple[Params, Bank]:
        params, bank = module.init(key)
        return {"con2em": params}, bank

    def loss(params: Params, bank: Bank, batch: Batch, draws: Draws) -> Any:
        head = functools.partial(parts.classify, params)
        return module.loss(params["con2em"], bank, head, parts.encode(params, batch.images), batch.labels, draws)

    return minimise(parts, loss, init=init, draw=lambda key, batch: module.draw(key, batch.labels))


CON2EM = Method(
    "Con2EM",
    con2em,
    settings={
        "alpha": Setting(Con2EM.alpha, above(0)),
        "beta": Setting(Con2EM.beta, at_least(0)),
        "lam": Setting(Con2EM.lam, between(0, 1)),
        "rho": Setting(Con2EM.rho, between(0, 1)),
        "mixup": Setting(Con2EM.mixup),
    },
    packages=(con2em_jax.con2em,),
)

# The same with RDM's batch size. On MNIST-sized data RDM keeps the usual one.
_LARGE = {"vlcs": 88, "pacs": 88, "office_home": 88, "terra_incognita": 40, "domain_net": 40, "folder": 88}
CON2EM_L = dataclasses.replace(
    CON2EM, title="Con2EM_L", presets={name: {"train.batch_size": size} for name, size in _LARGE.items()}
)
