"""What a run will take, worked out from the model's config and the data, before any weights load."""
