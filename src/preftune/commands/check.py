"""`preftune check`: how the data reads. Without a model, it does not import torch."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preftune import data
from preftune.config import Config
from preftune.core.errors import InputError
from preftune.data.formats.fields import TEACHER_CONTEXT
from preftune.data.prompts import read_prompts
from preftune.objectives import build_objective
from preftune.parallel.config import ParallelConfig
from preftune.run.settings import (
    check_sources,
    distills,
    has_teacher,
    in_mix,
    is_online,
    mix_data,
    named_for,
    with_objective,
)
from preftune.setup.arguments import InMemory
from preftune.setup.attempts import with_attempts_for
from preftune.training.config import REHEARSAL

if TYPE_CHECKING:
    from preftune.models.source import ModelSource
    from preftune.setup.teacher import TeacherSpec


def check(config: Config, objects: InMemory, dump: Path | None) -> dict[str, Any]:
    """Return the audit of the data, with that of each further source under `mix`."""
    config, tokenizer, context, vocab_size = with_objective(config, objects), objects.tokenizer, None, None
    if config.mix or distills(config.objective):
        check_sources(config, objects, build_objective(config.objective))
    stop_tokens: list[int] = []
    processor = teacher = None
    if config.model.path or objects.model is not None:
        from preftune.models.processor import find_processor
        from preftune.models.source import find_model, load_tokenizer

        source = find_model(config.model, objects.model, processor=objects.processor)
        tokenizer = load_tokenizer(source) if tokenizer is None else tokenizer
        context, vocab_size, stop_tokens = source.context, source.vocab_size, source.answer_stop_tokens
        processor = find_processor(source, tokenizer, config.data.processor)
        if has_teacher(config, objects) or TEACHER_CONTEXT in config.data.columns:
            from preftune.setup.policy import engine_spec
            from preftune.setup.teacher import find_teacher

            teacher = find_teacher(
                config.with_values(parallel=ParallelConfig()), objects, engine_spec(config, source), tokenizer, 1
            )
    elif config.model.tokenizer:
        raise InputError("model.tokenizer has no effect without a model. Pass --model too; no weights are loaded.")
    settings = with_attempts_for(config.objective, config.data)
    audit = partial(
        data.check,
        tokenizer=tokenizer,
        context=context,
        vocab_size=vocab_size,
        stop_tokens=stop_tokens,
        processor=processor,
    )
    result = audit(
        settings,
        rows=objects.rows,
        validation=settings.held_out(config.eval.data) if config.eval.data else None,
        test=settings.held_out(config.eval.test_data) if config.eval.test_data else None,
        held_rows={"validation": objects.validation_rows, "test": objects.test_rows},
        judged=is_online(config, objects),
        tasks=bool(config.env.factory),
        rewards=isinstance(config.objective, dict) and config.objective.get("name") == "reward_model",
        dump=None if dump is None else dump.expanduser(),
    )
    if teacher is not None and distills(config.objective) and not (result["errors"] or processor or config.env.named):
        result["errors"] += _teacher_errors(teacher, config.with_values(data=settings), objects, source, tokenizer)
    own_prompts = [REHEARSAL] if isinstance(config.train.rehearse, str) else []
    for name in [*(name for name in config.mix if name != REHEARSAL), *own_prompts]:
        with named_for(name):
            own = audit(mix_data(config, name), rows=objects.mix_rows.get(name), judged=name == REHEARSAL)
        if own["prompts_alone"] and name != REHEARSAL:
            own["errors"].append("it has prompts and no answers. To rehearse on them, name it as train.rehearse.")
        result.setdefault("mix", {})[name] = own
        result["errors"] += [in_mix(name, error) for error in own["errors"]]
    return result | {"ok": not result["errors"]}


def _teacher_errors(
    teacher: TeacherSpec, config: Config, objects: InMemory, source: ModelSource, tokenizer: Any
) -> list[str]:
    """Return why the teacher cannot read the data, such as a context that is too long or is no text."""
    from preftune.setup.policy import read_for

    samples = is_online(config, objects)
    try:
        if samples:
            corpus = read_for([source], read_prompts, config.data, tokenizer, rows=objects.rows).corpus
        else:
            corpus = read_for([source], data.prepare, config.data, tokenizer, rows=objects.rows)
        teacher.add_context(corpus, config.data, objects.rows, source, tokenizer, room=int(samples))
    except InputError as error:
        return [str(error)]
    return []
