"""Quantised checkpoints: their configs, the tensors that make up a weight, and what those mean."""
