"""Plan a batch's forward passes so that tokens that several packs share are computed once.

The batch's tree is walked depth first. Tokens that several packs need form a prefix, which gets a forward pass of its
own before the first of those packs, and its backward pass after the last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from preftune.core.types import Example
from preftune.scoring.pack import Subtree, fed_sequences, rope_kinds
from preftune.scoring.packing import PackGroup
from preftune.scoring.tree import Indices, Tree, sort_key

# A forward pass has a fixed cost, so a few shared tokens are cheaper to compute again in each pack. That is done for
# a prefix that saves less than the first share of a pack, and for at most the second share of the batch's tokens.
LEAST_SAVING, _MOST_REPEATED = 1 / 16, 0.03
_UNEVEN = 1.25  # packs of more than this many times the usual size keep other ranks waiting


def plan_walk(
    batch: Sequence[Example],
    positions: Sequence[int],
    pack_tokens: int,
    *,
    even: bool = False,
    rewards: bool = False,
    rope_length: Callable[[int], int] = lambda length: 0,
) -> list[PackGroup]:
    """Return the packs and prefixes for the examples at `positions`, in the order of their forward passes.

    An example stays whole, so one whose own tokens exceed `pack_tokens` gets a larger pack. A pack also computes a
    long prefix that it alone reads, unless `even` asks for passes of like size, for ranks that wait for each other.
    """
    if not positions:
        return []
    sequences = [fed_sequences(batch[position], rewards) for position in positions]
    flat = [sequence for own in sequences for sequence in own]
    tree = Tree(flat, 1, rope_kinds(flat, rewards, rope_length))
    borders = pairwise(accumulate(map(len, sequences), initial=0))
    paths = {position: tree.paths[start:stop] for position, (start, stop) in zip(positions, borders, strict=True)}

    is_trunk = _find_trunk(tree, paths, pack_tokens)
    packs = _fill_packs(paths, _by_prompt(batch, positions), pack_tokens, is_trunk)
    paths_of_pack = [[path for position in pack for path in paths[position]] for pack in packs]
    tokens_of_pack = list(map(_TokenSets(len(tree)).union, paths_of_pack))
    is_prefix = np.zeros(len(tree), bool)
    for tokens in tokens_of_pack:
        if even and len(tokens) > _UNEVEN * pack_tokens:
            is_prefix[tokens] = is_trunk[tokens]
    prefix_of, spans = _find_prefixes(tree, tokens_of_pack, pack_tokens, is_prefix)

    prefixes: list[Subtree] = []
    opening: dict[int, list[PackGroup]] = defaultdict(list)

    def subtree(tokens: Indices, own_prefix: int, paths: Sequence[Indices] = ()) -> Subtree:
        owners = prefix_of[tokens]
        carried = [
            (prefixes[index], tokens[owners == index])
            for index in np.unique(owners)
            if index != own_prefix and index >= 0
        ]
        return Subtree(tree, tokens[owners == own_prefix], carried, paths)

    last_pack: dict[int, int] = {}
    for index, (first, last) in enumerate(spans):
        # The first pack that needs a prefix needs all of it, so its tokens include the prefix's ancestors.
        needed = tokens_of_pack[first]
        own = needed[prefix_of[needed] == index]
        has_descendant = np.searchsorted(own, needed) < np.searchsorted(own, tree.ends[needed])
        prefixes.append(subtree(needed[has_descendant], index))
        opening[first].append(group := PackGroup(True, tokens=len(own), subtree=prefixes[-1], is_prefix=True))
        last_pack[id(group)] = last

    groups: list[PackGroup] = []
    index_after: dict[int, int] = {}
    cuts = sorted({0, len(packs), *(first for first, _ in spans), *(last + 1 for _, last in spans)})
    for start, stop in pairwise(cuts):
        parts = [subtree(tokens_of_pack[index], -1, paths_of_pack[index]) for index in range(start, stop)]
        run = [
            PackGroup(True, pack, len(part.own), subtree=part)
            for pack, part in zip(packs[start:stop], parts, strict=True)
        ]
        # The largest first: if memory runs out, it does so at once, and later packs reuse its blocks.
        groups += [*opening[start], *sorted(run, key=lambda group: -group.tokens)]
        index_after[stop - 1] = len(groups) - 1
    for index, group in enumerate(groups):
        if group.is_prefix:
            group.waits = index_after[last_pack[id(group)]] - index
    return groups


def _by_prompt(batch: Sequence[Example], positions: Sequence[int]) -> list[list[int]]:
    """Group the positions by their examples' prompt, with similar prompts side by side."""
    keys = {position: sort_key(batch[position].prompt) for position in positions}
    return [list(same) for _, same in groupby(sorted(positions, key=keys.__getitem__), key=keys.__getitem__)]


class _TokenSets:
    """Takes unions of a tree's paths, in time that depends on their lengths and not on the size of the tree."""

    def __init__(self, size: int) -> None:
        self._marked = np.zeros(size, bool)

    def union(self, paths: Sequence[Indices]) -> Indices:
        """Return the sorted tokens that lie on any of the paths."""
        parts = []
        for path in paths:
            parts.append(path[~self._marked[path]])
            self._marked[parts[-1]] = True
        tokens = np.sort(np.concatenate(parts))
        self._marked[tokens] = False
        return tokens


def _find_trunk(tree: Tree, paths: dict[int, list[Indices]], pack_tokens: int) -> NDArray[np.bool_]:
    """Say for each token whether several examples share it, and more tokens follow it than fit into a pack."""
    sets, examples_on = _TokenSets(len(tree)), np.zeros(len(tree), np.int64)
    for own in paths.values():
        examples_on[sets.union(own)] += 1
    return (examples_on > 1) & (tree.ends - np.arange(len(tree)) > pack_tokens)


def _fill_packs(
    paths: dict[int, list[Indices]], by_prompt: list[list[int]], pack_tokens: int, is_trunk: NDArray[np.bool_]
) -> list[list[int]]:
    """Return the positions of each pack's examples. A prompt's examples stay together if they fit into one pack.

    The trunk of a pack's first example does not count towards its size. So a pack follows one path of the trunk, and
    memory holds that path and the pack.
    """
    sets = _TokenSets(len(is_trunk))
    packs: list[list[int]] = []
    pack_of, size = np.zeros(len(is_trunk), np.int64), 0  # the number of the last pack that holds each token

    def add_if_it_fits(positions: list[int]) -> bool:
        nonlocal size
        tokens = sets.union([path for position in positions for path in paths[position]])
        new = tokens[pack_of[tokens] != len(packs)]
        if not packs or size + len(new) > max(pack_tokens, size):
            return False
        pack_of[new], size = len(packs), size + len(new)
        packs[-1] += positions
        return True

    for same_prompt in by_prompt:
        if add_if_it_fits(same_prompt):
            continue
        for position in same_prompt:
            if position == same_prompt[0] or not add_if_it_fits([position]):
                packs.append([position])
                tokens = sets.union(paths[position])
                pack_of[tokens], size = len(packs), int((~is_trunk[tokens]).sum())
    return packs


def _find_prefixes(
    tree: Tree, tokens_of_pack: list[Indices], pack_tokens: int, is_prefix: NDArray[np.bool_]
) -> tuple[Indices, list[tuple[int, int]]]:
    """Return the index of each token's prefix, and each prefix's first and last pack, in the order to compute them.

    The index is -1 for a token that each pack that needs it computes for itself. Tokens in `is_prefix` get a prefix
    even if only one pack needs them.
    """
    first, last, users = np.zeros((3, len(tree)), np.int64)
    for index, tokens in enumerate(tokens_of_pack):
        first[tokens[users[tokens] == 0]] = index
        last[tokens] = index
        users[tokens] += 1
    # In this order a prefix comes after the prefixes that hold its ancestors.
    keys = first * len(tokens_of_pack) + (len(tokens_of_pack) - 1 - last)
    carried = is_prefix | _worth_carrying(tree, keys, np.maximum(users - 1, 0), pack_tokens)
    _, samples, indices = np.unique(keys[carried], return_index=True, return_inverse=True)
    prefix_of = np.full(len(tree), -1, np.int64)
    prefix_of[carried] = indices
    return prefix_of, list(zip(first[carried][samples].tolist(), last[carried][samples].tolist(), strict=True))


def _worth_carrying(tree: Tree, keys: Indices, repeats: Indices, pack_tokens: int) -> NDArray[np.bool_]:
    """Say for each token whether it belongs in a prefix. `repeats` is how often it would be computed again otherwise.

    Unbranched runs of tokens with equal `keys` are decided as a whole, by what they save together with their
    descendants. The ancestors of a carried token are therefore carried too.
    """
    starts = np.flatnonzero(np.r_[True, (np.diff(tree.positions) != 1) | (np.diff(keys) != 0)])
    stops, before = np.r_[starts[1:], len(tree)], np.r_[0, np.cumsum(repeats)]
    saved_alone, saved = before[stops] - before[starts], before[tree.ends[starts]] - before[starts]
    order = np.argsort(saved, kind="stable")
    repeated = np.empty(len(starts), bool)
    repeated[order] = np.cumsum(saved_alone[order]) <= _MOST_REPEATED * len(tree)
    repeated &= saved <= LEAST_SAVING * pack_tokens
    return np.repeat(~repeated, stops - starts) & (repeats > 0)


def most_held(groups: Sequence[PackGroup]) -> tuple[int, int]:
    """Return the most tokens, and the most forward passes, whose activations wait for backward at one time."""
    changes = np.zeros((len(groups) + 1, 2), np.int64)
    for index, group in enumerate(groups):
        changes[index] += group.tokens, 1
        changes[index + group.waits + 1] -= group.tokens, 1
    tokens, passes = changes.cumsum(0).max(0).tolist()
    return tokens, passes
