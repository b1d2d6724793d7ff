"""The catalogue of methods. `contract` says what a method is, and each method has a file of its name.

Their docstrings share this notation. A batch has B examples from each of N source domains, in K classes. The encoder
gives an image x the features z [F], and the head h gives those the logits o = h(z). R_d is the risk of domain d, which
is the mean cross-entropy of its examples, and R̄ is the mean of the R_d. θ stands for all parameters.

"The reference" is the public implementation that we follow and test against, which docs/methods.md names. Published
figures rest on it, so where it differs from the method's paper, we do what it does.
"""

import importlib

from con2em_jax.base.errors import unknown_name
from con2em_jax.config import user_code
from con2em_jax.methods.contract import Method

IN_THE_PAPER = (
    *("con2em", "con2em_l", "erm", "mixup", "dann", "mldg", "groupdro", "irm", "arm", "vrex", "eqrm"),
    *("fish", "fishr", "coral", "mmd", "sagnet", "mixstyle", "rdm", "sagm", "pgrad", "tcri"),
)
REST_OF_DOMAINBED = (
    *("cdann", "mtl", "rsc", "sd", "andmask", "sandmask", "iga", "selfreg", "trm", "ib_erm", "ib_irm", "cad"),
    *("condcad", "transfer", "causirl_coral", "causirl_mmd", "adrmx", "urm"),
)
TRAINED = (*IN_THE_PAPER, *REST_OF_DOMAINBED, "con2em_plus", "con2em_tied", "miro", "erm_plus_plus")
METHODS = (*TRAINED, "swad", "jtt", "vl2v_adip", "zero_shot")


def find_method(name: str) -> Method:
    """Finds a method of the catalogue by its name, or loads the `METHOD` of a user's file."""
    if user_code.is_file(name):
        return user_code.definition(name, "METHOD", Method)
    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    return importlib.import_module(f"{__name__}.{name}").METHOD


def revision_of(name: str) -> int:
    """Gives the `revision` of a method of the catalogue, or 0 for a user's file, which it does not run."""
    return 0 if user_code.is_file(name) else find_method(name).revision
