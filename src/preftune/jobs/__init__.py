"""The parts of `rounds` and `antislop`. Such a job samples a model's answers, trains on them, and samples again."""
