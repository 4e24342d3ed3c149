"""The parts of an evaluation of saved or served models, which `eval` and `export` are built from."""
