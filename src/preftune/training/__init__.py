"""The one loop, with its optimiser, validation, stopping rules, checkpoints and trackers."""
