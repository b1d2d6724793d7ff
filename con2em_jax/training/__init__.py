"""Training: the pure step, the loop around it, and a run from config to summary."""
