"""Episodes: the model takes turns with tools or an environment. `episode.py` plays one."""
