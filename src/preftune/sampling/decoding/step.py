"""The device's side of a decoding step: attention over the cache, without gathering its keys into one tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from preftune.sampling.decoding.cache import Layer
from preftune.sampling.decoding.layout import COLUMNS, Sizes, TokenRun
from preftune.scoring.kernels.attention.options import AttentionOptions, Window

_MOST_QUERIES = 256  # of one row, in one product


class Step:
    """A step's layout as tensors on the device. It reads no value back, so that a CUDA graph can replay it."""

    def __init__(self, table: Tensor, sizes: Sizes, runs: Sequence[TokenRun], block_tokens: int) -> None:
        first = sizes.rows * sizes.row_blocks
        of_row, of_block, columns = table.tensor_split([first, first + 2 * sizes.blocks])
        self._blocks_of_row, columns = of_row.view(sizes.rows, -1), columns.view(COLUMNS, -1)
        self._row_of_block, self._index_of_block = of_block.view(2, -1)
        self.tokens, self.all_depths = columns[0], columns[2:5].sum(0)
        self.positions = self.all_depths + columns[1]
        self._written = columns[5], columns[4] % block_tokens
        self._in_prefix, self._in_prompt = columns[2:4, : sizes.rows, None]
        self._sizes, self._runs = sizes, runs
        self._widths = [sizes.longest_prefix, sizes.longest_prompt, sizes.row_blocks * block_tokens]
        self._seatings = [
            _Seating(columns[6:8, : sizes.rows], sizes.prefixes, sizes.prefix_seats),
            _Seating(columns[8:10, : sizes.rows], sizes.prompts, sizes.prompt_seats),
        ]
        self._hidden = cache(self._mask)

    def _mask(self, window: Window | None) -> Tensor:
        """Return the keys that each row does not see, as [rows, 1, 1, keys of prefix, prompt and answer]."""
        depths = self.all_depths[: self._sizes.rows, None]
        prefix, prompt, answer = (torch.arange(width, device=depths.device) for width in self._widths)
        key_depths = [
            prefix.where(prefix < self._in_prefix, depths + 1),
            (self._in_prefix + prompt).where(prompt < self._in_prompt, depths + 1),
            self._in_prefix + self._in_prompt + answer,
        ]
        return _unseen(torch.cat(key_depths, 1), depths, window)

    def attend(
        self, layers: Iterator[Layer], query: Tensor, key: Tensor, value: Tensor, _: object, **given: Any
    ) -> Tensor:
        """Write the step's keys and values into the next layer's cache, and attend as `TreeAttention` does."""
        layer, (blocks, indices) = next(layers), self._written
        for part, new in zip(layer.answers.parts, (key, value), strict=True):
            part[blocks, :, indices] = new[0].transpose(0, 1).to(part.dtype)
        queries, options = grouped_queries(query, layer), attention_options(query, given)
        outputs = [self._attend_last(queries[: self._sizes.rows], layer, options)]
        for run in self._runs:
            in_prefix, own = min(run.slots.prefix_length, run.shared), self._blocks_of_row[run.row]
            keys, values = (
                torch.cat(
                    [
                        *([prefixes[run.slots.prefix, :, :in_prefix]] if in_prefix else []),
                        prompts[run.slots.prompt, :, : run.shared - in_prefix],
                        answers[own].transpose(0, 1).flatten(1, 2)[:, : run.length],
                    ],
                    1,
                )
                for prefixes, prompts, answers in zip(*(store.parts for store in layer), strict=True)
            )
            outputs.append(attend_in_order(queries[run.among], keys, values, options))
        return torch.cat(outputs).flatten(1, 2)[None]

    def _attend_last(self, queries: Tensor, layer: Layer, options: AttentionOptions) -> Tensor:
        """Attend from each row's last token. Each slot and each block of the cache is read once, where it lies."""
        shared = [
            (seating, [part[: seating.slots, :, :width] for part in store.parts])
            for seating, store, width in zip(self._seatings, layer, self._widths, strict=False)
            if width
        ]
        own_keys, own_values = (part[: self._sizes.blocks] for part in layer.answers.parts)
        by_block = matmul_in_fp32(queries[self._row_of_block], own_keys.mT)
        scores = [seating.times(queries, keys.mT, matmul_in_fp32) for seating, (keys, _) in shared]
        scores.append(by_block[self._blocks_of_row].permute(0, 2, 3, 1, 4).flatten(3))
        weights = _weights(torch.cat(scores, -1), self._hidden(options.window), options).to(queries.dtype)
        *on_shared, on_own = weights.split([width for width in self._widths if width], -1)
        on_blocks = on_own.unflatten(3, (self._sizes.row_blocks, -1))[self._row_of_block, :, :, self._index_of_block]
        on_blocks[0].zero_()  # so that the padding in a row's table adds nothing
        # Gathered and summed, since adding into each row with atomics would round differently each time.
        output = (on_blocks @ own_values)[self._blocks_of_row].sum(1)
        for (seating, (_, values)), on_slot in zip(shared, on_shared, strict=True):
            output = output + seating.times(on_slot, values, torch.matmul)
        return output.to(queries.dtype)


class _Seating:
    """Arranges the rows that read one cache slot side by side, so that one product serves them all."""

    def __init__(self, of_rows: Tensor, slots: int, seats: int) -> None:
        """Take the arrangement from `of_rows`, which holds each row's slot and then each row's seat."""
        (self._slot_of_row, self._seat_of_row), self.slots, self._seats = of_rows, slots, seats

    def times(self, rows: Tensor, matrices: Tensor, matmul: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Multiply each row's matrices by those of the cached prompt that it reads.

        `rows` is [rows, key heads, queries for each key head, n], and `matrices` is [cached prompts, key heads, n, m].
        """
        _, heads, group, width = rows.shape
        grid = rows.new_zeros((self.slots, heads, self._seats, group, width))
        grid[self._slot_of_row, :, self._seat_of_row] = rows
        products = matmul(grid.flatten(2, 3), matrices).unflatten(2, (self._seats, group))
        return products[self._slot_of_row, :, self._seat_of_row]


def attention_options(query: Tensor, given: dict[str, Any]) -> AttentionOptions:
    """Return the options that a layer passes to its attention function, with the default scale filled in."""
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    return AttentionOptions(**given | {"scale": scale})


def grouped_queries(query: Tensor, layer: Layer) -> Tensor:
    """Return [1, heads, tokens, width] as [tokens, key heads, queries a key head, width], in the cache's dtype."""
    keys = layer.answers.parts[0]
    return query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1)).to(keys.dtype)


def attend_in_order(queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
    """Attend causally from the last tokens of one sequence, whose keys and values are [heads, tokens, width]."""
    outputs, arange = [], partial(torch.arange, device=keys.device)
    for start in range(0, len(queries), _MOST_QUERIES):
        by_head = queries[start : start + _MOST_QUERIES].transpose(0, 1)
        first = keys.shape[1] - len(queries) + start
        stop = first + by_head.shape[1]
        scores = matmul_in_fp32(by_head.flatten(1, 2), keys[:, :stop].mT).unflatten(1, by_head.shape[1:3])
        hidden = _unseen(arange(stop), arange(first, stop)[:, None], options.window)
        weights = _weights(scores.transpose(0, 1), hidden, options).to(values.dtype)
        outputs.append(torch.einsum("qhgk,hkw->qhgw", weights, values[:, :stop]))
    return torch.cat(outputs)


def _unseen(key_depths: Tensor, depths: Tensor, window: Window | None) -> Tensor:
    return ((key_depths > depths) | (key_depths < (0 if window is None else window.first_seen(depths))))[:, None, None]


def _weights(scores: Tensor, hidden: Tensor, options: AttentionOptions) -> Tensor:
    """Turn scores into weights, overwriting them. Both are [queries, key heads, queries a key head, keys]."""
    scores = scores.mul_(options.scale)
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
    if options.sinks is not None:
        weights *= torch.sigmoid(scores.logsumexp(-1) - options.sinks.float().view(scores.shape[1:3]))[..., None]
    return weights


def matmul_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply batches of matrices, and return the result in fp32 without rounding it to the inputs' dtype.

    Attention scores need this. In some models they reach thousands, where bf16's numbers lie 16 or more apart.
    """
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cuda and left.dtype != torch.float32:  # this way, the cache is not copied to fp32 at every step
            product = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
            return product.unflatten(0, left.shape[:-2])
        return left.float() @ right.float()
