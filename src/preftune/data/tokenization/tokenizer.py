"""Text to token ids in batches, through the tokenizer's Rust backend where that gives the same ids."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

import xxhash

from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length

# Inserted into a control token so that it is encoded as text. Unicode reserves these two for internal use.
BREAK = "\ufdd0\ufdef"
_PROBE = "A probe: 1,024 naïve  words.\n"
_MOST_TURNS_WITHOUT_OFFSETS = 64  # each costs one more encoding of the chat


class BatchTokenizer:
    """A wrapper that tokenizes texts in batches, and encodes control tokens that hold `BREAK` as plain text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        # This call also clears any padding or truncation that an earlier one left in the backend.
        bare = tokenizer(_PROBE, add_special_tokens=False)["input_ids"]
        with_specials = tokenizer(_PROBE)["input_ids"]
        starts = (at for at in range(len(with_specials)) if with_specials[at : at + len(bare)] == bare)
        self.start: list[int] = with_specials[: next(starts, 0)]  # what the tokenizer puts before plain text
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._backend: Any = backend if hasattr(backend, "encode_batch_fast") else None
        if self.encode([_PROBE]) != [bare]:
            self._backend = None
        self._probe_ids = with_specials
        self.continuation = lru_cache(4096)(self._continuation)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return each text's ids, with no special tokens added.

        A fast tokenizer uses every core, and releases the GIL.
        """
        encoded = self._encode(["" if BREAK in text else text for text in texts])
        return [self._with_breaks(text) if BREAK in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def encode_with_indices(self, text: str, edges: list[int]) -> tuple[list[int], list[int]]:
        """Return the ids of `text`, and how many of its tokens end at or before each character offset in `edges`."""
        if self._backend is not None:
            ids, ends = self._with_ends(text)
            return ids, [bisect_right(ends, edge) for edge in edges]
        if len(edges) > 2 * _MOST_TURNS_WITHOUT_OFFSETS:
            raise RowError(
                f"an answer has {len(edges) // 2:,} assistant turns, and the limit for a slow tokenizer is "
                f"{_MOST_TURNS_WITHOUT_OFFSETS}. Move the earlier turns into the prompt"
            )
        ids, *beginnings = self.encode([text, *(text[:edge] for edge in edges)])
        return ids, [common_prefix_length(beginning, ids) for beginning in beginnings]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is not None:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def _with_breaks(self, text: str) -> list[int]:
        if self._backend is not None:
            return self._with_ends(text)[0]
        return list(chain.from_iterable(self._encode(text.split(BREAK))))

    def _with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids of `text`, and the offset at which each token ends."""
        encoding = (self._mending_backend if BREAK in text else self._backend).encode(text, add_special_tokens=False)
        added = self._added_ids
        ids: list[int] = []
        ends: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            pieces = [token]
            if token in added and BREAK in text[start:end]:  # a vocabulary of whole words has put it together again
                pieces = list(chain.from_iterable(self._encode(text[start:end].split(BREAK))))
            ids += pieces
            ends += [end] * len(pieces)
        return ids, ends

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self._backend.get_added_tokens_decoder())

    @cached_property
    def _mending_backend(self) -> Any:
        """Return a copy of the backend that removes each BREAK after matching control tokens, before encoding the
        rest.
        """
        rules = json.loads(self._backend.to_str())
        mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        rules["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [rules["normalizer"]])]}
        for token in rules["added_tokens"]:
            token["normalized"] = False
        backend = type(self._backend).from_str(json.dumps(rules))
        backend.encode_special_tokens = self._backend.encode_special_tokens
        return backend

    def _continuation(self, text: str) -> list[int]:
        """Return the ids of `text` in the middle of a sequence, without the space that some tokenizers put first."""
        for lead in ("\n", "0", ""):
            before, together = self.encode([lead, lead + text])
            if together[: len(before)] == before:
                break
        return together[len(before) :]

    def last_boundary(self, text: str, within: int = 120) -> int:
        """Return the offset of the last special token in the last `within` characters, or 0.

        No token spans that point.
        """
        found = self._boundaries.findall(text, max(len(text) - within, 0)) if self._boundaries else None
        return text.rfind(found[-1]) if found else 0

    @cached_property
    def _boundaries(self) -> re.Pattern[str] | None:
        # A fast tokenizer cuts text at its added tokens first, and encodes each part on its own.
        if self._backend is None or self._backend.encode_special_tokens:
            return None
        added = self._backend.get_added_tokens_decoder().values()
        firm = [token.content for token in added if token.special and not (token.normalized or token.single_word)]
        return re.compile("|".join(map(re.escape, sorted(firm, key=len, reverse=True)))) if firm else None

    def digest(self) -> str:
        """Return a hash of everything that decides the ids. Names and paths are left out."""
        tokenizer = self.tokenizer
        rules = self._backend.to_str() if self._backend is not None else ascii(sorted(tokenizer.get_vocab().items()))
        settings = (
            type(tokenizer).__qualname__,
            sorted(tokenizer.special_tokens_map.items()),
            [getattr(tokenizer, key, None) for key in ("split_special_tokens", "sanitize_control_tokens")],
            self._probe_ids,
        )
        return xxhash.xxh3_128_hexdigest((rules + ascii(settings)).encode())
