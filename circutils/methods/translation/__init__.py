"""Encoder-decoder translation models: contrastive items, their words' tokens, scoring and translating."""
