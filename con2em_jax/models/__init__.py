"""Image encoders in Flax Linen, their pretrained weights, and the affine layer that heads are made of."""
