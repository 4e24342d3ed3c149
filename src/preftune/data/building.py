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
from preftune.data.audit.row_checks import check_row, verify_ids
from preftune.data.audit.statistics import add_statistics
from preftune.data.config import DataConfig
from preftune.data.formats.records import Record
from preftune.data.io.rows import RowError
from preftune.data.io.sources import Source
from preftune.data.reading import read_records
from preftune.data.templated import mark_templated
from preftune.data.tokenization.encoder import CharacterEncoder, Ids, Rendered, TokenEncoder
from preftune.data.tokenization.pictures import PictureReader, picture_roots
from preftune.data.tokenization.store import StoreWriter, TokenStore, write_manifest

_BATCH_ROWS = 256
_BATCH_BYTES = 2**21

Batch = list[tuple[Location, tuple[Record, bytes, Rendered] | RowError]]  # the bytes are the record's JSON


@dataclass
class BuildSettings:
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
    audit = Audit(settings.encoder.unit, names=[source.name for source in settings.sources])
    encoder = settings.encoder
    pictures = PictureReader(settings.sources, settings.config, encoder.processor, encoder.unit == "tokens")
    with ExitStack() as stack:
        writer = StoreWriter(folder, stack)
        advance = stack.enter_context(progress("Preparing rows", settings.config.limit))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        started = ((batch, pool.submit(encoder.encode, texts)) for batch, texts in _batches(settings, audit, pictures))
        # `pairwise` stays one batch ahead, so the tokenizer works on one batch while the next is rendered.
        for (batch, future), _ in pairwise(chain(started, [([], Future())])):
            _store_batch(batch, iter(future.result()), settings, audit, writer, pictures)
            advance(len(batch))
        writer.flush()
    if pictures.stamps:
        audit.picture_roots, audit.picture_stamps = picture_roots(settings.sources, settings.config), pictures.stamps
    add_statistics(TokenStore.open(folder), audit)
    write_manifest(folder, audit.stored())


def _batches(settings: BuildSettings, audit: Audit, pictures: PictureReader) -> Iterator[tuple[Batch, list[str]]]:
    """Rendered rows, with all their texts to tokenize."""
    batch: Batch = []
    texts: list[str] = []
    size = 0
    encoder, version = settings.encoder, settings.config.version
    finds_pictures = version > 1 and (encoder.processor is not None or encoder.unit != "tokens")
    records = read_records(settings.sources, settings.config, audit, finds_pictures)
    for location, record in mark_templated(records, encoder.has_markers, audit, by_row=version == 1):
        try:
            if isinstance(record, RowError):
                raise record
            if record.pictures:
                pictures.read(record, location[0])
                size += sum(len(picture.content) for picture in record.pictures)
            as_json, rendered = record.to_json(), settings.encoder.render(record)
            batch.append((location, (record, as_json, rendered)))
            texts += rendered.texts
            size += len(as_json)
        except RowError as error:
            batch.append((location, error.copy()))
        except InputError as error:
            raise InputError(f"{audit.where(*location)}: {error}") from None
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch, texts
            batch, texts, size = [], [], 0
    yield batch, texts


def _store_batch(
    batch: Batch,
    ids: Iterator[Ids],
    settings: BuildSettings,
    audit: Audit,
    writer: StoreWriter,
    pictures: PictureReader,
) -> None:
    """Record each row's findings, and store the row unless one of them drops it."""
    policy = {"malformed": settings.config.invalid, "overlong": settings.config.overlong}
    for location, row in batch:
        try:
            if isinstance(row, RowError):
                raise row
            record, as_json, rendered = row
            encoded = rendered.finish(list(islice(ids, len(rendered.texts))))
            if record.pictures:
                pictures.place(record, encoded.prompt, encoded.answers)
            found = dict.fromkeys((*record.findings, *rendered.findings), "")
            if rendered.mode == "no_tokenizer":
                found |= check_row(encoded, record, None, False)
            else:
                verify_ids(encoded, record, settings.vocab_size)
                found |= check_row(encoded, record, settings.max_tokens, policy["overlong"] == "truncate")
            audit.readings[rendered.mode] = audit.readings.get(rendered.mode, 0) + 1
        except RowError as error:
            found = {error.kind: str(error)}
        for kind, detail in found.items():
            audit.flag(kind, location, detail)
            if settings.stop_early and policy.get(kind) == "error":
                raise InputError(blocking_errors(audit, settings.config)[0])
        if DROPPED.isdisjoint(found):
            writer.add(location, record, as_json, encoded)
            audit.keep(record)
