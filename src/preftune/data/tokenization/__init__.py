"""Records to token ids, and the files that store them."""
