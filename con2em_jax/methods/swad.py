"""SWAD: ERM, whose weights are averaged over the steps in which the validation loss stays low.

Cha et al., SWAD: Domain Generalization by Seeking Flat Minima, arXiv 2102.08604.

The averaging is the option `train.average=swad`, which any other method can take too.
"""

from con2em_jax import Method
from con2em_jax.methods.kit import DIGITS, PHOTOS, find_method

METHOD = Method("SWAD", find_method("erm").build, presets={(*PHOTOS, *DIGITS): {"train.average": "swad"}})
