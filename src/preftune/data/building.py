"""One pass over the data: read, tokenize, check and store each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from preftune.core.console import progress
from preftune.core.errors import InputError
from preftune.data.audit.findings import DROPPED, Audit, Location
from preftune.data.audit.report import blocking_errors
from preftune.data.audit.row_checks import check_row, overlong_answers, verify_ids
from preftune.data.audit.statistics import add_statistics
from preftune.data.config import DataConfig
from preftune.data.formats.records import Record
from preftune.data.grouping import group_attempts, with_answers
from preftune.data.io.rows import RowError
from preftune.data.io.sources import Source
from preftune.data.reading import read_records
from preftune.data.system_message import with_system_message
from preftune.data.templated import mark_templated
from preftune.data.tokenization.encoder import CharacterEncoder, Encoded, Ids, Rendered, TokenEncoder
from preftune.data.tokenization.images import ImageReader, image_roots
from preftune.data.tokenization.store import StoreWriter, TokenStore, write_manifest

_BATCH_ROWS = 256
_BATCH_BYTES = 2**21

Batch = list[tuple[Location, tuple[Record, bytes, Rendered] | RowError]]  # the bytes are the record's JSON


@dataclass
class BuildSettings:
    """The inputs of one pass over the data: the sources, the config, the encoder and the model's limits."""

    sources: Sequence[Source]
    config: DataConfig
    encoder: TokenEncoder | CharacterEncoder
    context: int | None
    vocab_size: int | None
    stop_early: bool  # raise at the first row that the config forbids, instead of listing them all

    def __post_init__(self) -> None:
        self.max_tokens = self.config.max_tokens or self.context
        if self.max_tokens and self.context and self.max_tokens > self.context:
            raise InputError(
                f"data.max_tokens: {self.max_tokens:,} is more than the model's context of {self.context:,} tokens. "
                "Lower it, or leave it out."
            )


def build(settings: BuildSettings, folder: Path) -> None:
    """Read, tokenize and check every row, and write the token store and its audit into `folder`."""
    audit = Audit(settings.encoder.unit, names=[source.name for source in settings.sources])
    encoder = settings.encoder
    images = ImageReader(settings.sources, settings.config, encoder.processor, encoder.unit == "tokens")
    with ExitStack() as stack:
        writer = StoreWriter(folder, stack)
        advance = stack.enter_context(progress("Preparing rows", settings.config.limit))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        started = (
            (batch, pool.submit(encoder.encode, texts)) for batch, texts in _batches(settings, audit, images, folder)
        )
        # `pairwise` stays one batch ahead, so the tokenizer works on one batch while the next is rendered.
        for (batch, future), _ in pairwise(chain(started, [([], Future())])):
            _store_batch(batch, iter(future.result()), settings, audit, writer, images)
            advance(len(batch))
        writer.flush()
    if images.stamps:
        audit.image_roots, audit.image_stamps = image_roots(settings.sources, settings.config), images.stamps
    add_statistics(TokenStore.open(folder), audit)
    write_manifest(folder, audit.stored())


def _batches(
    settings: BuildSettings, audit: Audit, images: ImageReader, folder: Path
) -> Iterator[tuple[Batch, list[str]]]:
    """Yield batches of rendered rows, each with the texts to tokenize."""
    batch: Batch = []
    texts: list[str] = []
    size = 0
    encoder, version = settings.encoder, settings.config.version
    finds_images = version > 1 and (encoder.processor is not None or encoder.unit != "tokens")
    records = read_records(settings.sources, settings.config, audit, finds_images)
    records = mark_templated(records, encoder.has_markers, audit, by_row=version == 1)
    if settings.config.system:
        records = with_system_message(records, settings.config.system)
    if settings.config.format == "attempts":
        records = group_attempts(records, settings.config, folder)
    for first, record in records:
        try:
            rows = _rendered(first, record, encoder, images)
        except InputError as error:
            raise InputError(f"{audit.where(*first)}: {error}") from None
        batch += rows
        for kept, as_json, rendered in (row for _, row in rows if not isinstance(row, RowError)):
            texts += rendered.texts
            size += len(as_json) + sum(len(image.content) for image in kept.images)
        if len(batch) >= _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch, texts
            batch, texts, size = [], [], 0
    yield batch, texts


def _rendered(
    location: Location, record: Record | RowError, encoder: TokenEncoder | CharacterEncoder, images: ImageReader
) -> Batch:
    """Render a record, and return the result or the error of each of its rows.

    If a task's attempts fail together, they are retried one by one, so that only the faulty rows are reported.
    """
    if isinstance(record, RowError):
        return [(location, record.copy())]

    def rendered(one: Record) -> Batch:
        rows = one.rows or [location]
        try:
            return [(rows[0], (one, one.to_json(), encoder.render(one)))]
        except RowError as error:
            return [(row, error.copy()) for row in rows]

    try:
        if record.images:
            images.read(record, location[0])
    except RowError as error:
        return [(row, error.copy()) for row in record.rows or [location]]
    if len(together := rendered(record)) == 1:
        return together
    alone = [rendered(with_answers(record, [index]))[0] for index in range(len(record.rows))]
    sound = [index for index, (_, row) in enumerate(alone) if not isinstance(row, RowError)]
    faulty: Batch = [(at, row) for at, row in alone if isinstance(row, RowError)]
    return faulty + (rendered(with_answers(record, sound)) if sound else [])


def _store_batch(
    batch: Batch,
    ids: Iterator[Ids],
    settings: BuildSettings,
    audit: Audit,
    writer: StoreWriter,
    images: ImageReader,
) -> None:
    """Record each row's findings, and store the row unless one of them drops it."""
    policy = {"malformed": settings.config.invalid, "overlong": settings.config.overlong}

    def flag(kind: str, detail: str, rows: Sequence[Location]) -> None:
        for row in rows:
            audit.flag(kind, row, detail)
            if settings.stop_early and policy.get(kind) == "error":
                raise InputError(blocking_errors(audit, settings.config)[0])

    for location, row in batch:
        rows: Sequence[Location] = [location]
        try:
            if isinstance(row, RowError):
                raise row
            record, as_json, rendered = row
            rows = record.rows or rows
            encoded = rendered.finish(list(islice(ids, len(rendered.texts))))
            if record.images:
                images.insert_ids(record, encoded.prompt, encoded.answers)
            found = dict.fromkeys((*record.findings, *rendered.findings), "")
            limit = None if rendered.mode == "no_tokenizer" else settings.max_tokens
            if rendered.mode != "no_tokenizer":
                verify_ids(encoded, record, settings.vocab_size)
            # Drop only the overlong attempts, and keep the task's others.
            if record.rows and policy["overlong"] != "truncate" and (long := overlong_answers(encoded, limit)):
                for index, detail in long.items():
                    flag("overlong", detail, [rows[index]])
                if not (fitting := [index for index in range(len(rows)) if index not in long]):
                    continue
                record, encoded = with_answers(record, fitting), _with_answers(encoded, fitting)
                rows, as_json = record.rows, record.to_json()
            found |= check_row(encoded, record, limit, policy["overlong"] == "truncate")
            audit.readings[rendered.mode] = audit.readings.get(rendered.mode, 0) + len(rows)
        except RowError as error:
            found = {error.kind: str(error)}
        for kind, detail in found.items():
            flag(kind, detail, rows if kind in DROPPED else rows[:1])
        if DROPPED.isdisjoint(found):
            writer.add(rows[0], record, as_json, encoded)
            audit.keep(record)
            audit.merged += len(rows) - 1


def _with_answers(encoded: Encoded, indices: list[int]) -> Encoded:
    branches = {new: encoded.branches[old] for new, old in enumerate(indices) if old in encoded.branches}
    return Encoded(
        encoded.prompt, [encoded.answers[at] for at in indices], [encoded.scored[at] for at in indices], branches
    )
