"""Which examples of a batch share a forward pass."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from preftune.core.types import Example, Tokens, common_prefix
from preftune.scoring.pack import Subtree, fed_sequences
from preftune.scoring.tree import sort_key


@dataclass(frozen=True)
class Budget:
    """The size of packs. They fill up to `tokens`.

    Where prefixes are not carried across packs, one may grow to `limit` to keep a prompt's examples together.
    """

    tokens: int
    limit: int
    carries: bool = True  # False as a last resort, where even the shared tokens do not fit into memory together


CPU_CACHE_BYTES = 2 * 2**30  # for the sampler's keys and values, where the system's free memory says little
# Longer packs make matrix products no faster, and cost memory.
DEFAULT_BUDGETS = {"cuda": Budget(8192, 8192), "cpu": Budget(768, 1536), "mps": Budget(768, 1536)}


@dataclass
class PackGroup:
    """The plan for one forward pass: the positions of its examples in the batch, and how many tokens it feeds."""

    share: bool
    positions: list[int] = field(default_factory=list)
    tokens: int = 0
    _sequences: list[Tokens] = field(default_factory=list, repr=False)
    _keys: list[bytes] = field(default_factory=list, repr=False)
    subtree: Subtree | None = field(default=None, repr=False)  # where the pass is part of a walk over the batch
    is_prefix: bool = False  # it then has no examples, and later passes read its keys and values
    waits: int = 0  # the number of later forward passes that run before its backward pass

    def plus(self, batch: Sequence[Example], positions: Iterable[int]) -> PackGroup:
        """Return a copy that also holds the examples at `positions`."""
        grown = PackGroup(self.share, [*self.positions], self.tokens, [*self._sequences], [*self._keys])
        for position in positions:
            grown.positions.append(position)
            for sequence in fed_sequences(batch[position]):
                grown._add(sequence)
        return grown

    def _add(self, sequence: Tokens) -> None:
        key = sort_key(sequence)
        index = bisect_left(self._keys, key)
        neighbours = self._sequences[max(index - 1, 0) : index + 1]
        self._keys.insert(index, key)
        self._sequences.insert(index, sequence)
        if self.share:
            self.tokens += len(sequence) - max((common_prefix(sequence, n) for n in neighbours), default=0)
        else:
            self.tokens = len(self._sequences) * max(map(len, self._sequences))


def group_into_packs(batch: Sequence[Example], budget: Budget, *, share: bool) -> list[PackGroup]:
    """Split a batch into packs that share nothing with each other. An example over the budget gets its own pack."""
    groups: list[PackGroup] = []
    for positions in _units(batch, budget, share):
        grown = groups[-1].plus(batch, positions) if groups else None
        if grown is not None and grown.tokens <= budget.tokens:
            groups[-1] = grown
        else:
            groups.append(PackGroup(share).plus(batch, positions))
    return groups


def _units(batch: Sequence[Example], budget: Budget, share: bool) -> Iterable[list[int]]:
    """Yield the sets of examples that should stay together, in the order in which to pack them."""
    if not share:
        lengths = [max(map(len, fed_sequences(example))) for example in batch]
        yield from ([position] for position in sorted(range(len(batch)), key=lengths.__getitem__))
        return
    keys = [sort_key(example.prompt) for example in batch]
    for _, same_prompt in groupby(sorted(range(len(batch)), key=keys.__getitem__), key=keys.__getitem__):
        unit = PackGroup(share)
        for position in same_prompt:
            grown = unit.plus(batch, [position])
            if unit.positions and grown.tokens > max(budget.limit, unit.tokens):
                yield unit.positions
                grown = PackGroup(share).plus(batch, [position])
            unit = grown
        yield unit.positions
