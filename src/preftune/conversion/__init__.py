"""Translate another trainer's config into ours. It imports no torch."""
