"""Con2EM+ without statistics heads, so that its distribution loss stays alive while a whole encoder trains.

μ is the feature itself, and σ the batch's spread within classes. A learned σ = exp(½·FC(z)) is held down by nothing in
the features that the head ignores. It grows there until it makes up all of the distance between two cells.
These settings are ours, and not the paper's. docs/method.md says how they depart from it.
"""

import dataclasses

from con2em_jax import Setting
from con2em_jax.methods.kit import find_method

PLUS = find_method("con2em_plus")
METHOD = dataclasses.replace(PLUS, title="Con2EM_Tied", settings={**PLUS.settings, "tied": Setting(True)})
