"""Read and edit attention patterns, in decoder-only and translation models."""
