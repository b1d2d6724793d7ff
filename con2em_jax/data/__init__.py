"""From image files to balanced, augmented batches. Nothing here knows of models."""
