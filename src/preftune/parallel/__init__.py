"""Many processes: the mesh, and one file for each way of splitting a model. Start with `build.py`."""
