"""One pass over the data: read, encode, screen and write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from preftune.core.console import progress
from preftune.core.errors import InputError
from preftune.data.audit import row_checks
from preftune.data.audit.findings import Audit, Location
from preftune.data.audit.statistics import add_statistics
from preftune.data.config import DataConfig
from preftune.data.io.rows import RowError
from preftune.data.io.sources import Source
from preftune.data.reading import BadRow, ParsedRow, read_rows
from preftune.data.tokenization.encoder import Encoded, Encoder, Ids, Rendered, verify
from preftune.data.tokenization.store import StoreWriter, TokenStore, write_manifest

_BATCH_ROWS = 256
_BATCH_BYTES = 2**21

Batch = list[tuple[ParsedRow, Rendered] | BadRow]


@dataclass(frozen=True)
class BuildSettings:
    sources: Sequence[Source]
    config: DataConfig
    encoder: Encoder
    max_tokens: int | None
    vocab_size: int | None
    stop_early: bool  # at the first row that the config does not allow, rather than listing them all


def refusal(kind: str, config: DataConfig, where: str, detail: str) -> InputError | None:
    """The error for a row of this kind, unless the config says to go on without it."""
    if kind == "malformed" and config.invalid == "error":
        fix = "Correct the row, or set data.invalid=drop to skip such rows"
    elif kind == "overlong" and config.overlong == "error":
        fix = "Set data.overlong=drop or data.overlong=truncate, or raise data.max_tokens if the model allows"
    else:
        return None
    return InputError(f"{where}: {detail}. {fix}; `preftune check` lists them all.")


def build(job: BuildSettings, folder: Path) -> None:
    audit = Audit(job.encoder.unit, names=[source.name for source in job.sources])
    with ExitStack() as stack:
        writer = StoreWriter(folder, stack)
        advance = stack.enter_context(progress("Preparing rows", job.config.limit))
        sink = _Sink(job, audit, writer)
        for batch, encodings in _encoded(job, _batches(job, audit), stack.enter_context(ThreadPoolExecutor(1))):
            sink.take(batch, iter(encodings))
            advance(len(batch))
        writer.flush()
    add_statistics(TokenStore.open(folder), audit)
    write_manifest(folder, audit.stored())


def _batches(job: BuildSettings, audit: Audit) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for entry in read_rows(job.sources, job.config, audit):
        if isinstance(entry, BadRow):
            batch.append(entry)
        else:
            size += len(entry.written)
            try:
                batch.append((entry, job.encoder.render(entry.record)))
            except RowError as error:
                batch.append(BadRow(entry.place, str(error)))
            except InputError as error:
                raise InputError(f"{audit.where(*entry.place)}: {error}") from None
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _encoded(
    job: BuildSettings, batches: Iterator[Batch], pool: ThreadPoolExecutor
) -> Iterator[tuple[Batch, list[Ids]]]:
    """Each batch with the ids of its texts. The tokenizer works on one while the next is rendered."""
    waiting: list[tuple[Batch, Future[list[Ids]]]] = []
    for batch in batches:
        texts = [text for item in batch if not isinstance(item, BadRow) for text in item[1].texts]
        waiting.append((batch, pool.submit(job.encoder.encode, texts)))
        if len(waiting) > 1:
            earlier, future = waiting.pop(0)
            yield earlier, future.result()
    for batch, future in waiting:
        yield batch, future.result()


class _Sink:
    """Applies the policy for bad rows, and stores the rest."""

    def __init__(self, job: BuildSettings, audit: Audit, writer: StoreWriter) -> None:
        self._job, self._audit, self._writer = job, audit, writer
        self._shapes = audit.statistics.setdefault("conversations", {"multi_turn": 0, "with_system": 0})

    def take(self, batch: Batch, encodings: Iterator[Ids]) -> None:
        for item in batch:
            if isinstance(item, BadRow):
                self._drop("malformed", item.place, item.problem)
                continue
            entry, plan = item
            try:
                encoded = plan.finish(list(islice(encodings, len(plan.texts))))
                if plan.reading != "no_tokenizer":
                    verify(encoded, entry.record, self._job.vocab_size)
            except RowError as error:
                self._drop("malformed", entry.place, str(error))
                continue
            self._audit.readings[plan.reading] = self._audit.readings.get(plan.reading, 0) + 1
            for kind in plan.findings:
                self._audit.flag(kind, entry.place)
            if reason := row_checks.skip_reason(encoded, entry.record):
                self._drop(reason, entry.place)
            elif plan.reading == "no_tokenizer" or self._fits(entry, encoded):
                self._keep(entry, encoded)

    def _fits(self, entry: ParsedRow, encoded: Encoded) -> bool:
        limit = self._job.max_tokens
        prompt, answer = len(encoded.prompt), max(map(len, encoded.answers))
        if limit is None or prompt + answer <= limit:
            return True
        detail = f"it has {prompt + answer:,} tokens (prompt {prompt:,}, answer {answer:,}), "
        detail += f"and the limit is {limit:,}"
        may_cut = self._job.config.overlong == "truncate"
        if reason := row_checks.truncate(encoded, entry.record, limit) if may_cut else "overlong":
            self._drop(reason, entry.place, detail)
            return False
        self._audit.flag("cut", entry.place, detail)
        return True

    def _keep(self, entry: ParsedRow, encoded: Encoded) -> None:
        for kind in row_checks.row_findings(encoded, entry.record):
            self._audit.flag(kind, entry.place)
        if isinstance(prompt := entry.record.prompt, list) and len(prompt) > 1:
            self._shapes["multi_turn"] += sum(turn["role"] == "user" for turn in prompt) > 1
            self._shapes["with_system"] += prompt[0]["role"] == "system"
        self._writer.add(entry.place, entry.record, entry.written, encoded)
        self._audit.kept += 1

    def _drop(self, kind: str, place: Location, detail: str = "") -> None:
        if self._job.stop_early and (error := refusal(kind, self._job.config, self._audit.where(*place), detail)):
            raise error
        self._audit.flag(kind, place, detail)
