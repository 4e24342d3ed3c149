"""The parts of `preftune antislop`: its inputs, the passes that make rows to train on, and its result."""
