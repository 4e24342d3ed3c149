"""Finding, loading, adapting and saving a model."""
