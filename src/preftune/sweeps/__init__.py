"""The parts of a sweep: its grid, each run's config, the checks before the first run, and the ranking."""
