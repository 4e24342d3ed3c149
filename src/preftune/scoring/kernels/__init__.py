"""Fast kernels. `choice.py` turns each on only after it has repeated the plain one's results."""
