"""Finds a model's files in a folder or on the Hub, and explains why one cannot be downloaded."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download

from preftune.core.errors import first_line
from preftune.models.private.transformers import optional_file


def find_file(name: str, filename: str, revision: str | None) -> Path | None:
    """Return the local path of a model's file, downloading it if needed, or None if that fails for any reason.

    Most files are optional, and offline only the cached ones count.
    """
    try:
        found = optional_file(name, filename, revision)
    except (OSError, ValueError):
        return None
    return None if found is None else Path(found)


def why_unreachable(name: str, filename: str, revision: str | None) -> str | None:
    """Return why a file could not be downloaded and how to fix that, or None if it simply does not exist."""
    if Path(name).is_dir():
        return None
    try:
        hf_hub_download(name, filename, revision=revision)
    except errors.GatedRepoError:
        return (
            f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, then run `hf auth login` or set HF_TOKEN."
        )
    except errors.RevisionNotFoundError:
        return f"{name} has no branch, tag or commit {revision!r}. Correct model.revision."
    except errors.RepositoryNotFoundError:
        return (
            f"found no model at {name!r}: it is no folder, and the Hub has no public model of that name. Check the "
            "spelling; for a private model, run `hf auth login`."
        )
    except (errors.RemoteEntryNotFoundError, errors.HFValidationError):
        return None
    except Exception as error:  # the client's errors, and those of the HTTP library under it
        if constants.is_offline_mode():
            return f"{name} is no folder and its {filename} is not in the cache. Unset HF_HUB_OFFLINE to download it."
        reason = first_line(error.__cause__ or error).rstrip(".")
        return (
            f"{name} is no folder, and the Hub did not give its {filename}: {reason}. Check the name and the network."
        )
    return f"the Hub failed to give {filename} of {name}, but answers now. Try again."
