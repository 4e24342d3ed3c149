"""A file or folder for each command. Each checks its arguments before it imports torch, which takes seconds."""
