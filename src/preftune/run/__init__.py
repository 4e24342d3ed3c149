"""The parts of a training run around its loop: its inputs, its sources, its record and its own evaluation."""
