"""Architectures, loading, kernels, precision and the TransformerLens bridge."""
