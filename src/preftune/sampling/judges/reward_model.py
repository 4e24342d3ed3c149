"""A reward model as a judge. Its weights are in memory only while it judges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging as transformers_logging

from preftune.core.errors import InputError
from preftune.core.paths import file_digest
from preftune.data.config import DataConfig
from preftune.data.formats.records import RawAnswer, Record
from preftune.data.io.rows import RowError
from preftune.data.prompts import Prompt
from preftune.data.tokenization.encoder import TokenEncoder
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.device import free_memory, has_bf16
from preftune.models.hub import find_file
from preftune.models.loading import ModelSpec, load_model
from preftune.models.precision import Precision, autocast
from preftune.models.reward_head import as_reward_model
from preftune.models.source import ModelSource, explained, find_model, load_tokenizer
from preftune.sampling.judges import Case, Judge, Verdicts, refuse_pictures

_BATCH_TOKENS = {"cuda": 16384, "cpu": 2048}  # with padding

Inputs = dict[str, list[int]]


class RewardModelJudge(Judge):
    if_unreadable = "Its scores are not finite: check its weights."

    def __init__(self, path: str, name: str, device: torch.device) -> None:
        self._path, self.name, self._device = path, name, device
        hint = "Name a reward model's folder or hub name, or a function as my_module:my_judge."
        self._precision = Precision.of(ModelConfig(), has_bf16=has_bf16(device))
        self._adapted: ModelSource | None = None
        with explained(f"{name}: cannot read {path}", hint):
            if find_file(path, "adapter_config.json", None):
                source = find_model(ModelConfig(path=path), key=name)
                if not source.is_reward_model:
                    raise InputError(f"{name}: the adapter {path} has no reward head. {hint}")
                source, self._tokenizer = as_reward_model(source, load_tokenizer(source))
                self._adapted = source
            else:
                config = AutoConfig.from_pretrained(path, trust_remote_code=False)
                classifies = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or [])
                if not classifies or config.num_labels != 1:
                    raise InputError(f"{name}: {path} is no sequence classifier with one output. {hint}")
                source = ModelSource(ModelConfig(), config, path, key=name)
                self._tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        context = getattr(source.config.get_text_config(), "max_position_embeddings", math.inf)
        self._context = min(context, self._tokenizer.model_max_length)
        has_template = bool(self._tokenizer.chat_template)
        self._takes_two_texts = not has_template and type(source.config) in MODEL_FOR_MASKED_LM_MAPPING
        # Without a template, a conversation is the bare text of its turns.
        self._encoders: dict[type, TokenEncoder] = {
            kind: TokenEncoder(self._tokenizer, DataConfig(template=template))
            for kind, template in ((str, "auto"), (list, "auto" if has_template else "none"))
        }
        self.identity = list(map(file_digest, source.weight_files + source.adapter_files)), self._encoders[str].digest()

    def try_out(self, prompt: Prompt) -> None:
        self._inputs(Case(prompt, ("Yes.",)))

    @torch.no_grad()
    def decide(self, cases: Sequence[Case], verdicts: Verdicts) -> None:
        inputs = list(map(self._inputs, cases))
        model = self._load()
        settings = model.config.get_text_config()
        has_pad = settings.pad_token_id is not None
        for places in self._batches([len(one["input_ids"]) for one in inputs]):
            rows = [inputs[place] for place in places]
            if not has_pad:  # the score is read at the last token that is no pad, so any other token will do
                last = {row["input_ids"][-1] for row in rows}
                settings.pad_token_id = model.config.pad_token_id = next(n for n in count() if n not in last)
            padded = {
                key: pad_sequence(
                    [torch.tensor(row[key]) for row in rows], True, settings.pad_token_id if key == "input_ids" else 0
                ).to(self._device)
                for key in rows[0]
            }
            with autocast(self._device, self._precision.compute):
                scores = model(**padded).logits[:, 0].tolist()
            for place, score in zip(places, scores, strict=True):
                verdicts.keep(place, score if math.isfinite(score) else None)
            verdicts.advance(len(places))

    def _load(self) -> Any:
        free_memory()
        if self._adapted is not None:
            spec = ModelSpec(self._adapted, LoraConfig(), self._device, self._precision, trains=False)
            return load_model(spec).eval()
        transformers_logging.disable_progress_bar()
        with explained(f"{self.name}: cannot load the weights of {self._path}"):
            return AutoModelForSequenceClassification.from_pretrained(
                self._path,
                dtype=self._precision.compute,
                use_safetensors=True,
                trust_remote_code=False,
            ).to(self._device)

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """The longest first, and neighbours in length together."""
        order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
        while order:
            size = max(_BATCH_TOKENS.get(self._device.type, 2048) // lengths[order[0]], 1)
            yield order[:size]
            del order[:size]

    def _inputs(self, case: Case) -> Inputs:
        """As training would have them, so that a control token typed in an answer stays text."""
        prompt, (answer,) = case
        refuse_pictures(self.name, prompt)
        if not self._takes_two_texts:
            record = Record(prompt.written, [RawAnswer(answer)], tools=prompt.form.get("tools"))
            encoder = self._encoders[type(prompt.written)]
            try:
                rendered = encoder.render(record)
                encoded = rendered.finish(encoder.encode(rendered.texts))
            except RowError as error:
                raise InputError(f"{self.name} cannot read {prompt.example.source}: {error}.") from None
            ids = encoded.prompt + encoded.answers[0]
            inputs = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        else:
            question = "\n\n".join(turn.get("content") or "" for turn in prompt.messages)
            inputs = dict(self._tokenizer(question, answer, split_special_tokens=True, return_attention_mask=True))
        if (length := len(inputs["input_ids"])) > self._context:
            raise InputError(
                f"{self.name}: {self._path} reads {self._context} tokens, and {prompt.example.source} with its answer "
                f"has {length}. Lower sample.max_tokens (in an evaluation, eval.sample_tokens), or data.max_tokens "
                "with data.overlong=drop."
            )
        return inputs
