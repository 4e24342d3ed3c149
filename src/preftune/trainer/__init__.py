"""`Trainer`: a model that samples, scores, takes gradients, steps and saves, for a run's loop or a user's own."""

from preftune.trainer.trainer import Trainer

__all__ = ["Trainer"]
