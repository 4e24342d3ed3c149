"""The teacher that a config names: found and checked before any weights load, and then built."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.types import Example, Needs, Tokens, prompt_key
from preftune.data import Corpus, DataConfig
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.data.io.rows import Row
from preftune.data.prompt_rows import columns_of
from preftune.data.prompts import prepare_each
from preftune.data.teacher_context import teacher_prompts
from preftune.models.config import LoraConfig
from preftune.models.quantized import check_quantizer
from preftune.models.source import ModelSource, find_model, load_tokenizer
from preftune.parallel.build import build_engine
from preftune.parallel.config import ParallelConfig
from preftune.parallel.dims import check_dims
from preftune.sampling.client import Client
from preftune.sampling.journal import key_of
from preftune.sampling.served_teacher import ServedTeacher, served_context, served_model
from preftune.scoring.engine import EngineSpec
from preftune.scoring.reference import LiveReference
from preftune.scoring.teacher import LocalTeacher, Teacher
from preftune.setup.arguments import InMemory
from preftune.setup.policy import read_for, rendering_keys


@dataclass(frozen=True)
class TeacherSpec:
    """Describes the teacher: a local `model`, a server's `client`, or else the model as training starts."""

    model: EngineSpec | None = None
    parallel: ParallelConfig = field(default_factory=ParallelConfig)  # of that model
    client: Client | None = None
    served_model: str = ""
    served_context: int | None = None  # the most tokens that the server scores, if it says
    top_k: int = 0
    prompts: dict[tuple[str, int], Tokens] = field(default_factory=dict)  # `add_context` fills it

    @property
    def is_start(self) -> bool:
        """Return whether the teacher is the student's own starting model."""
        return self.model is None and self.client is None

    @property
    def fingerprint(self) -> str:
        """Return a hash of all that decides the teacher's outputs. Every process must ask for it."""
        model = self.model
        weights = model and (world.on_main(lambda: model.source.fingerprint), model.lora.quantize)
        return key_of(weights, self.served_model, self.top_k)

    def add_context(
        self,
        corpus: Corpus,
        settings: DataConfig,
        rows: Any,
        source: ModelSource,
        tokenizer: Any,
        token_budget: int = 0,
        columns: dict[str, Row] | None = None,
    ) -> str | None:
        """Note the prompts that the teacher reads for a corpus, and return their hash if any has a context.

        `settings` and `rows` are what the corpus was read from. `token_budget` is that of a sampled answer.
        `columns` are the corpus's rows by `Example.source`, if they have been read already.
        """
        found = {}
        if column := settings.columns.get(TEACHER_CONTEXT):
            rendering = DataConfig(**rendering_keys(settings))
            prepare = partial(read_for, [source], _prepare_any_length, rendering, tokenizer)
            found = teacher_prompts(
                corpus, columns or columns_of(corpus, settings, rows), column, lambda own: prepare(rows=own)
            )
        self.prompts.update(found)
        self.check_lengths(corpus, source, token_budget)
        return key_of([prompt_key(tokens) for tokens in found.values()]) if found else None

    def refuse_measuring_drift(self, settings: DataConfig, key: str) -> None:
        """Call it for held-out data that has no context. A teacher that needs one would be the start itself there."""
        if self.is_start and (column := settings.columns.get(TEACHER_CONTEXT)):
            raise InputError(
                f"{key}: no row has any text in `{column}`, so the teacher would be the starting model itself, and "
                "any change would count as a loss. Add that column, or measure with a judge."
            )

    def check_lengths(self, examples: Iterable[Example], student: ModelSource, token_budget: int = 0) -> None:
        """Refuse an example that is too long for the teacher. `token_budget` is that of a sampled answer."""
        limit = self.served_context if self.client else (self.model.source if self.model else student).context
        context = student.context or 2**31
        if limit is None or (limit >= context and not self.prompts):
            return
        for example in examples:
            prompt = self.prompts.get((example.source, prompt_key(example.prompt)), example.prompt)
            answer = min(token_budget or max(len(one.tokens) for one in example.answers), context - len(example.prompt))
            if (length := len(prompt) + answer) > limit:
                raise InputError(
                    f"{example.source}: the teacher would read {length:,} tokens, and its limit is {limit:,}. "
                    f"Shorten that row{', or lower sample.max_tokens' if token_budget else ''}"
                    f"{', or start vLLM with a higher --max-model-len' if self.client else ''}."
                )

    def build(self, cleanup: ExitStack, start: Callable[[], LiveReference] | None = None) -> Teacher:
        """Load the teacher. Where that is the starting model, `start` gives it."""
        if self.client is not None:
            return ServedTeacher(self.client, self.served_model, self.top_k, self.prompts)
        if self.model is None:
            assert start is not None
            return LocalTeacher.of(start(), self.prompts)
        engine = build_engine(self.model, self.parallel)
        cleanup.callback(engine.release)
        return LocalTeacher.of(LiveReference(engine, Needs(), is_policy=False), self.prompts)


def _prepare_any_length(settings: DataConfig, tokenizer: Any, **options: Any) -> Corpus:
    """Tokenise without the student's length limit. `check_lengths` applies the teacher's limit later."""
    options["context"] = None
    return prepare_each(settings, tokenizer, **options)


def find_teacher(config: Config, objects: InMemory, policy: EngineSpec, tokenizer: Any, processes: int) -> TeacherSpec:
    """Refuse a teacher that cannot teach this model, as one with another tokenizer cannot."""
    settings = config.teacher
    if config.parallel.context > 1:
        raise InputError("parallel.context: distillation does not split a pack's tokens. Use parallel.shard instead.")
    if objects.teacher is not None and (settings.path or settings.server):
        raise InputError("teacher: a loaded model was passed, and the config names another teacher too. Keep one.")
    if not (settings.path or settings.server or objects.teacher is not None):
        return TeacherSpec()
    if policy.source.processor:
        raise InputError("The data has images, and only the starting model can teach on those. Remove the teacher.")
    if settings.server:
        client = Client(settings, "teacher")
        name = world.on_main(lambda: served_model(client, settings.server_model, settings.top_k, tokenizer))
        context = world.on_main(lambda: served_context(client, name))
        return TeacherSpec(client=client, served_model=name, served_context=context, top_k=settings.top_k)

    if objects.teacher is not None and objects.teacher is policy.source.loaded:
        raise InputError("teacher: this is the model that is tuned. Leave it out, and the teacher is its start.")
    loading = policy.source.settings.with_values(
        path=settings.path, revision=settings.revision, tokenizer=None, compile=False, recompute=False
    )
    source = find_model(loading, objects.teacher, key="teacher.path")
    if source.is_reward_model:
        raise InputError("teacher.path: this is a reward model, which predicts no tokens. Use it as judge.model.")
    _check_same_tokenizer(source, policy.source, tokenizer)
    lora = LoraConfig(quantize=settings.quantize)
    check_quantizer(lora, "teacher.quantize")
    # Quantised weights cannot be split, so each process then holds the whole teacher.
    parallel = ParallelConfig(replicate=processes, shard=1) if settings.quantize else config.parallel
    check_dims(parallel, source, lora, processes)
    return TeacherSpec(as_teacher(replace(policy, source=source, lora=lora)), parallel)


def as_teacher(spec: EngineSpec) -> EngineSpec:
    """Return the spec of a model that is frozen, and held in the precision in which it computes."""
    return replace(spec, trains=False, frozen_base=True)


def _tokenizer_of(teacher: ModelSource) -> Any:
    """Return its tokenizer. A loaded model's is the one where it was loaded from, or None if there is none."""
    if teacher.loaded is None:
        return load_tokenizer(teacher)
    if origin := teacher.config.name_or_path:
        with suppress(InputError):
            return load_tokenizer(replace(teacher, settings=teacher.settings.with_values(tokenizer=origin)))
    log.warning("teacher: its tokenizer was not found, so only the vocabularies' sizes are compared.")
    return None


def _check_same_tokenizer(teacher: ModelSource, student: ModelSource, tokenizer: Any) -> None:
    is_same = teacher.vocab_size >= min(student.vocab_size, len(tokenizer))
    if (theirs := _tokenizer_of(teacher)) is not None:
        is_same &= theirs.get_vocab().items() >= tokenizer.get_vocab().items()
    if not is_same:
        raise InputError(
            f"teacher.path: {teacher.settings.path or 'the teacher'} has another tokenizer than the model, so their "
            "tokens cannot be compared. Name a teacher of the same family, or train with objective.name=sft on its "
            "answers, which `preftune sample` writes."
        )
