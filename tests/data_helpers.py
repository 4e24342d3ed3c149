"""Small tokenizers, chat templates in the styles of real model families, and rows to read."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from preftune.core.errors import InputError
from preftune.data import DataConfig, prepare
from preftune.data.audit.findings import Audit
from preftune.data.io.rows import RowError, Unvoted
from preftune.data.io.sources import find_sources
from preftune.data.reading import read_records

CHATML = """\
{%- if tools %}{{ '<turn>system\n' + tools | tojson + '<end>\n' }}{% endif %}
{%- for m in messages %}
{{- '<turn>' + m.role + '\n' + (m.content or '') }}
{%- for call in m.tool_calls %}{{ '<call>' + call.function | tojson }}{% endfor %}
{{- '<end>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"""

# A begin token, headers, and trimmed content.
LLAMA3 = """\
{{- bos_token }}
{%- for m in messages %}{{ '<turn>' + m.role + '<head>\n\n' + m.content | trim + '<end>' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant<head>\n\n' }}{% endif %}"""

# No system role, and turns must alternate.
GEMMA = """\
{{- bos_token }}
{%- for m in messages %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('turns must alternate') }}{% endif %}
{{- '<turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' + m.content | trim + '<end>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}"""

# No generation prompt, and the system message moves into the last user turn.
MISTRAL = """\
{{- bos_token }}
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in messages if m.role != 'system' %}
{%- if m.role == 'user' %}{{ '[INST] ' + (system if loop.last else '') + m.content + ' [/INST]' }}
{%- else %}{{ ' ' + m.content + eos_token }}{% endif %}
{%- endfor %}"""

# Thoughts are kept only after the last user turn, and the generation prompt opens one.
QWEN3 = """\
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
{%- set said = m.content if loop.index0 > ns.asked else m.content.split('</think>')[-1].lstrip() %}
{{- '<turn>' + m.role + '\n' + said + '<end>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' }}
{%- if thinking is not false %}{{ '<think>\n' }}{% endif %}
{%- endif %}"""

TEMPLATES = {"chatml": CHATML, "llama3": LLAMA3, "gemma": GEMMA, "mistral": MISTRAL, "qwen3": QWEN3}
_SPECIALS = ["<s>", "</s>", "<turn>", "<end>", "<head>"]
_TEXT = "The sky is blue green grey clear. The sea is blue. system user assistant model tool"


@cache
def _trained(spaces):
    backend = Tokenizer(models.BPE())
    if spaces == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": _SPECIALS, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator([_TEXT], trainers.BpeTrainer(vocab_size=400, **options))
    return backend.to_str()


def make_tokenizer(template=None, adds=None, eos="</s>", spaces="bytes", **options):
    """Token 0 is `<s>`. `adds` is what it puts around plain text, such as `<s> $A`."""
    backend = Tokenizer.from_str(_trained(spaces))
    if adds:
        backend.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    options = {"bos_token": "<s>", "eos_token": eos, "chat_template": template, **options}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def user(content, **extras):
    return {"role": "user", "content": content, **extras}


def assistant(content, **extras):
    return {"role": "assistant", "content": content, **extras}


def system(content):
    return {"role": "system", "content": content}


def pair(prompt="The sky is", chosen=" blue", rejected=" green", **extras):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **extras}


def id_pair(prompt, chosen, rejected, **extras):
    return {"prompt_ids": list(prompt), "chosen_ids": list(chosen), "rejected_ids": list(rejected), **extras}


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read(rows=None, **settings):
    """The canonical records, before any row is judged. The first malformed row raises."""
    config = DataConfig(**settings)
    sources = find_sources(config.path, config.split, config.subset, rows)
    audit = Audit(names=[source.name for source in sources])
    records = []
    for location, record in read_records(sources, config, audit):
        if isinstance(record, Unvoted):
            continue
        try:
            if isinstance(record, RowError):
                raise record
            records.append(json.loads(record.to_json()))
        except RowError as error:
            raise InputError(f"{audit.where(*location)}: {error}") from None
    return records


def prepared(rows=None, tokenizer=None, context=None, vocab_size=None, stop_tokens=(), **settings):
    tokenizer = make_tokenizer() if tokenizer is None else tokenizer
    config = DataConfig(**settings)
    return prepare(config, tokenizer, context=context, vocab_size=vocab_size, stop_tokens=stop_tokens, rows=rows)


def texts(example, tokenizer):
    """The prompt, and the scored part of each answer."""
    scored = [a.tokens if a.scored is None else a.tokens[a.scored] for a in example.answers]
    return [tokenizer.decode(tokens.tolist()) for tokens in (example.prompt, *scored)]


def plain(example):
    """An example as values that compare."""
    answers = [
        (a.tokens.tolist(), a.rank, a.label, a.reward, a.ref_logp, a.scored is None or a.scored.tolist())
        for a in example.answers
    ]
    return example.prompt.tolist(), answers, example.weight, example.final_token
