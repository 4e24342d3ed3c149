"""Hashes of the prompts that a run trained on, which tell unseen data from its own once the file is gone."""

from __future__ import annotations

import base64

import numpy as np
from numpy.typing import NDArray

from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.evaluation.history import store, stored

_NAME = "trained_prompts.json"


def store_trained_prompts(folder: RunFolder, keys: NDArray[np.uint64]) -> None:
    """Store the hashes of the training prompts, so that a later evaluation can recognise them."""
    store(folder, _NAME, {"hashes": base64.b64encode(np.unique(keys).astype("<u8").tobytes()).decode()})


def trained_prompts(folder: RunFolder) -> NDArray[np.uint64] | None:
    """Return the hashes of a run's training prompts, or None if the run stored none."""
    if not (content := stored(folder, _NAME)):
        return None
    try:
        keys = np.frombuffer(base64.b64decode(content.get("hashes", ""), validate=True), "<u8")
    except (TypeError, ValueError):
        keys = np.empty(0, "<u8")
    if not len(keys):
        raise InputError(f"{folder.path / _NAME} is damaged. Restore it, or delete it.")
    return keys
