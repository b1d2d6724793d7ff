"""Scoring a predictor, during training or from a checkpoint."""
