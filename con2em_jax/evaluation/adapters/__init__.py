"""Test-time adaptation: a stored model changes with the unlabelled pictures of the domain that it is answering for.

`contract` says what an adapter is, and each adapter has a file of its name.
"""

import importlib

from con2em_jax.base.errors import unknown_name
from con2em_jax.config import user_code
from con2em_jax.evaluation.adapters.contract import Adapter

ADAPTERS = ("t3a", "tent")


def find_adapter(name: str) -> Adapter:
    """Finds one of ours by its name, or loads the `ADAPTER` of a user's file."""
    if user_code.is_file(name):
        return user_code.definition(name, "ADAPTER", Adapter)
    if name not in ADAPTERS:
        raise unknown_name("adapter", name, ADAPTERS)
    return importlib.import_module(f"{__name__}.{name}").ADAPTER
