"""What training is built from: batches, their losses, the optimiser, stopping rules, checkpoints and trackers."""
