"""Models as GGUF files: a starting model in the tuned one's type, and a file as something to evaluate."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from preftune.core.types import Example
from preftune.gguf.programs import FLOATS, SLOTS, Converter, serving
from preftune.models.config import LoraConfig
from preftune.models.device import free_memory
from preftune.models.loading import ModelSpec, load_model
from preftune.models.lora import merge_adapter
from preftune.models.precision import DTYPES, Precision
from preftune.models.rounding import Rounding
from preftune.models.saving import save_model
from preftune.models.source import ModelSource

_LEAST_CONTEXT, _ROOM_TO_ANSWER = 2048, 512


def staging_dtype(kind: str, source: torch.dtype) -> str:
    """Return the dtype of the Hugging Face folder that llama.cpp converts.

    For float types we round the weights ourselves, since llama.cpp's rounding to nearest would lose the update.
    """
    return FLOATS.get(kind) or next((name for name, dtype in DTYPES.items() if dtype == source), "fp32")


@contextmanager
def converted(
    converter: Converter,
    source: ModelSource,
    tokenizer: Any,
    kind: str,
    quantize: Any = None,
    within: Path | None = None,
) -> Iterator[Path]:
    """Convert a model to a temporary GGUF file, and yield its path. `quantize` is how a run held an adapter's base."""
    dtype = staging_dtype(kind, source.result_dtype)
    with tempfile.TemporaryDirectory(prefix="preftune-", dir=within) as scratch:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            spec = ModelSpec(source, LoraConfig(quantize=quantize), torch.device("cpu"), Precision(), for_merging=True)
            model = merge_adapter(load_model(spec)) if source.has_adapter else load_model(spec)
            rounding = Rounding.of(DTYPES[dtype], source=source.result_dtype, compute=torch.float32, seed="start")
            save_model(model, Path(folder), rounding)
            del model
            free_memory()
            tokenizer.save_pretrained(folder)
            converter.convert(Path(folder), dtype, kind, Path(scratch, "start.gguf"))
        yield Path(scratch, "start.gguf")


def context_for(source: ModelSource, examples: Sequence[Example], max_tokens: int) -> int:
    """Return a context that holds any of `examples` and `max_tokens` more, as far as the model's own does."""
    lengths = (len(one.prompt) + max((len(answer.tokens) for answer in one.answers), default=0) for one in examples)
    context = max(max(lengths, default=0) + max(max_tokens, _ROOM_TO_ANSWER), _LEAST_CONTEXT)
    return min(context, source.context or context)


@contextmanager
def served(file: Path, context: int) -> Iterator[dict[str, Any]]:
    """Serve the file within this context, and yield the `sample` settings that reach the server."""
    with serving(file, context, torch.get_num_threads()) as address:
        yield {"server": address, "server_model": file.name, "concurrency": SLOTS}
