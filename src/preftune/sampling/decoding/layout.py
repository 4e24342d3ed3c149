"""The host's side of a decoding step: which tokens it feeds, and where their keys lie in the cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from preftune.core.types import Example
from preftune.sampling.decoding import DecoderRow


class Slots(NamedTuple):
    """Where the cache holds a prompt."""

    prompt: int
    prefix: int = 0
    prefix_length: int = 0  # 0 where it shares none
    offset: int = 0  # of an answer's positions from its depths, after images


class TokenRun(NamedTuple):
    """Consecutive tokens of one row that are fed in the same step."""

    row: int
    slots: Slots
    shared: int  # the prompt's tokens that the row follows
    length: int  # of the row's own tokens, up to the last of these
    among: slice  # the step's tokens


class Sizes(NamedTuple):
    """All numbers that decide the shapes in a decoding step. A seat is a row's index among those that read one slot."""

    rows: int
    prefixes: int
    prefix_seats: int
    longest_prefix: int
    prompts: int
    prompt_seats: int
    longest_prompt: int  # without its prefix
    blocks: int
    row_blocks: int  # of the longest answer


# For each token: its id, its position less its depth, the lengths of its prefix and of the rest of its prompt, its
# index in its answer, the block that takes its keys, and the slot and seat for its prefix and for its prompt.
COLUMNS = 10


class StepLayout:
    """The tokens of one decoding step: each row's last, and any that the cache lacks, such as a tool's result."""

    def __init__(
        self,
        rows: Sequence[DecoderRow],
        slots: Mapping[Example, Slots],
        blocks: Sequence[Sequence[int]],
        block_tokens: int,
    ) -> None:
        """Lay the rows out. `blocks` lists the cache blocks of each row."""
        self._blocks, self._entries = blocks, list[tuple[int, ...]]()
        prefix_seats, prompt_seats = Counter[int](), Counter[int]()

        def add(number: int, at: int, *seats: int) -> None:
            row, own = rows[number], slots[rows[number].prompt]
            in_prefix, block = min(own.prefix_length, row.shared), blocks[number][at // block_tokens]
            self._entries.append((row.tokens[at], own.offset, in_prefix, row.shared - in_prefix, at, block, *seats))

        for number, row in enumerate(rows):
            own = slots[row.prompt]
            prefix_seats[own.prefix] += bool(own.prefix_length)
            prompt_seats[own.prompt] += 1
            # Seat 0 is for the rows that read nothing there.
            prefix_seat = prefix_seats[own.prefix] if own.prefix_length else 0
            add(number, len(row.tokens) - 1, own.prefix, prefix_seat, own.prompt, prompt_seats[own.prompt] - 1)
        longest_prefix, longest_prompt = (max(entry[column] for entry in self._entries) for column in (2, 3))
        self.sizes = Sizes(
            len(rows),
            *((1 + max(prefix_seats), 1 + max(prefix_seats.values())) if longest_prefix else (0, 0)),
            longest_prefix,
            1 + max(prompt_seats),
            max(prompt_seats.values()),
            longest_prompt,
            1 + max(map(max, blocks)),
            max(map(len, blocks)),
        )
        self.runs: list[TokenRun] = []
        for number, row in enumerate(rows):
            if earlier := range(row.fed, len(row.tokens) - 1):
                among = slice(len(self._entries), len(self._entries) + len(earlier))
                self.runs.append(TokenRun(number, slots[row.prompt], row.shared, earlier.stop, among))
                for at in earlier:
                    add(number, at, 0, 0, 0, 0)

    def pad_to(self, sizes: Sizes) -> None:
        """Add idle rows, which take one more seat at the first prompt and write to block 0."""
        self._entries += [(*[0] * (COLUMNS - 1), sizes.prompt_seats)] * (sizes.rows - self.sizes.rows)
        self.sizes = sizes._replace(prompt_seats=sizes.prompt_seats + 1)

    def table(self) -> np.ndarray:
        """Return one array for the device: each row's blocks, each block's row and index there, and the tokens."""
        of_row = np.zeros((self.sizes.rows, self.sizes.row_blocks), np.int64)
        for line, own in zip(of_row, self._blocks, strict=False):
            line[: len(own)] = own
        of_block = np.zeros((2, self.sizes.blocks), np.int64)
        of_block[:, of_row] = np.indices(of_row.shape)
        return np.concatenate([of_row.ravel(), of_block.ravel(), np.array(self._entries, np.int64).T.ravel()])
