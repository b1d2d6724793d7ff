"""From a folder of runs to tables and figures. Nothing here needs JAX, the data or the weights."""
