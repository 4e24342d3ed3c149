"""From a model's own answers to the final-token rows that train its over-used phrases out."""
