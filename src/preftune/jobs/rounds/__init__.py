"""The parts of `preftune rounds`: each round's prompts and settings, and its results."""
