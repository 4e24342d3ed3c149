"""Packs to scores: token trees, attention, the head, model loading, LoRA and the reference."""
