"""A vLLM that the run starts and stops itself. It runs in other processes, and nothing here imports it."""
