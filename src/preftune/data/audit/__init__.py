"""What is wrong with the data, and how that is reported."""
