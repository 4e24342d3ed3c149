"""Examples to scores: token trees, packs, the scorer, the head and the reference."""
