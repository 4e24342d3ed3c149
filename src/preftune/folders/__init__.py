"""The folders that commands write: claiming and resuming one, and the model that a user takes away."""
