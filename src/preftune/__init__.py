"""Exact, fast preference tuning for Hugging Face language models."""
