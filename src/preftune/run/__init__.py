"""A training run around its Trainer: its inputs, its sources, the loop, its record and its own evaluation."""
