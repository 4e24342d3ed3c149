"""Faster layers for a whole fp32 model on a CPU."""
