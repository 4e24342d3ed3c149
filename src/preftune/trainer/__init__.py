"""The public `Trainer`, for a training loop of the user's own."""

from preftune.trainer.trainer import Trainer

__all__ = ["Trainer"]
