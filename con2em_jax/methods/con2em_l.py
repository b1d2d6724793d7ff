"""Con2EM-L: Con2EM with RDM's large batches. Cao and Chen, arXiv 2412.10089."""

import dataclasses

from con2em_jax.methods.con2em import METHOD as CON2EM
from con2em_jax.methods.rdm import BATCH_SEARCHES, BATCH_SIZES

METHOD = dataclasses.replace(CON2EM, title="Con2EM_L", presets=BATCH_SIZES, searches=BATCH_SEARCHES)
