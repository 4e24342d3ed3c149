"""A reward model as a judge. It is loaded for its first verdict, and then stays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging as transformers_logging

from preftune.core.errors import InputError
from preftune.core.paths import file_digest
from preftune.core.types import Answer, Example, Needs
from preftune.data.config import DataConfig
from preftune.data.formats.records import RawAnswer, Record
from preftune.data.io.rows import RowError
from preftune.data.prompts import Prompt
from preftune.data.tokenization.encoder import TokenEncoder
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.device import has_bf16
from preftune.models.hub import find_file
from preftune.models.precision import Precision, autocast
from preftune.models.reward_head import as_reward_model
from preftune.models.source import ModelSource, explained, find_model, load_tokenizer
from preftune.sampling.judges import Case, Judge, ScoreSink, refuse_images, seen_prompt
from preftune.sampling.sample import Sample
from preftune.scoring.engine import EngineSpec, whole_engine
from preftune.scoring.memory import within_memory

_BATCH = 32

Inputs = dict[str, list[int]]


class RewardModelJudge(Judge):
    """A judge that scores answers with a local reward model."""

    if_unreadable = "Its scores are not finite: check its weights."

    def __init__(self, path: str, name: str, device: torch.device) -> None:
        self._path, self.name, self._device = path, name, device
        hint = "Name a reward model's folder or hub name, or a function as my_module:my_judge."
        self._precision = Precision.of(ModelConfig(), has_bf16=has_bf16(device))
        with explained(f"{name}: cannot read {path}", hint):
            config = None
            if not find_file(path, "adapter_config.json", None):
                config = AutoConfig.from_pretrained(path, trust_remote_code=False)
                classifies = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or [])
                if not classifies or config.num_labels != 1:
                    raise InputError(f"{name}: {path} is no sequence classifier with one output. {hint}")
            self._is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING or getattr(
                config, "is_encoder_decoder", False
            )
            if self._is_encoder:
                source = ModelSource(ModelConfig(), config, path, key=name)
                self._tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
            elif (source := find_model(ModelConfig(path=path), key=name)).is_reward_model:
                source, self._tokenizer = as_reward_model(source, load_tokenizer(source))
            else:
                raise InputError(f"{name}: the adapter {path} has no reward head. {hint}")
        self.source, self._pad = source, config and config.get_text_config().pad_token_id
        self._context = min(source.context or math.inf, self._tokenizer.model_max_length)
        has_template = bool(self._tokenizer.chat_template)
        self._takes_two_texts = self._is_encoder and not has_template
        # Without a template, a conversation is the bare text of its turns.
        self._encoders: dict[type, TokenEncoder] = {
            kind: TokenEncoder(self._tokenizer, DataConfig(template=template), rewards=True)
            for kind, template in ((str, "auto"), (list, "auto" if has_template else "none"))
        }
        self.identity = list(map(file_digest, source.weight_files + source.adapter_files)), self._encoders[str].digest()

    def load(self) -> None:
        """Load the reward model, which then stays in memory."""
        _ = self._model

    def try_out(self, prompts: Sequence[Prompt]) -> None:
        """Tokenise a made-up answer, so that a prompt that the model cannot take fails early."""
        self._inputs(prompts[0], Sample([], "Yes.", True))

    def decide(self, cases: Sequence[Case], verdicts: ScoreSink) -> None:
        """Score the cases in batches. A score that is not finite counts as no score."""
        for start in range(0, len(cases), _BATCH):
            inputs = [self._inputs(case.prompt, *case.answers) for case in cases[start : start + _BATCH]]
            scores = self._by_encoder(inputs) if self._is_encoder else self._by_scorer(inputs)
            for index, score in enumerate(scores, start):
                verdicts.keep(index, score if math.isfinite(score) else None)
            verdicts.advance(len(scores))

    def _by_scorer(self, inputs: Sequence[Inputs]) -> list[float]:
        """Score sequences with a decoder model through the scorer, so that shared prompts run once."""
        sequences = (np.array(one["input_ids"], np.int32) for one in inputs)
        # transformers reads the score at the last token that is no padding, and some models pad with their end token.
        sequences = (ids[: np.flatnonzero(ids != self._pad)[-1] + 1] for ids in sequences)
        batch = [Example(ids[:-1], (Answer(ids[-1:]),)) for ids in sequences]
        outputs = within_memory(self._model, batch, partial(self._model.score, batch, Needs(reward_head=True)))
        return [float(output.token_logps.sum()) for output in outputs]

    @torch.no_grad()
    def _by_encoder(self, inputs: Sequence[Inputs]) -> list[float]:
        """Score padded sequences with an encoder model, which attends both ways and so can share nothing."""
        pads = {"input_ids": self._model.config.pad_token_id or 0}
        padded = {
            key: pad_sequence([torch.tensor(one[key]) for one in inputs], True, pads.get(key, 0)).to(self._device)
            for key in inputs[0]
        }
        with autocast(self._device, self._precision.compute):
            return self._model(**padded).logits[:, 0].tolist()

    @cached_property
    def _model(self) -> Any:
        if not self._is_encoder:
            spec = EngineSpec(self.source, LoraConfig(), self._device, self._precision, trains=False)
            return whole_engine(replace(spec, frozen_base=spec.adapted or spec.stored_as_computed))
        transformers_logging.disable_progress_bar()
        with explained(f"{self.name}: cannot load the weights of {self._path}"):
            return AutoModelForSequenceClassification.from_pretrained(
                self._path,
                dtype=self._precision.compute,
                use_safetensors=True,
                trust_remote_code=False,
                use_kernels=False,
            ).to(self._device)

    def _inputs(self, prompt: Prompt, answer: Sample) -> Inputs:
        """Tokenise a prompt and its answer as training would, so that a typed control token stays text."""
        refuse_images(self.name, prompt)
        written = seen_prompt(prompt, answer) if answer.episode else prompt.written
        if not self._takes_two_texts:
            said = RawAnswer(turns=answer.messages) if answer.messages else RawAnswer(answer.text)
            record = Record(written, [said], tools=prompt.form.get("tools"), templated=prompt.templated)
            encoder = self._encoders[type(written)]
            try:
                rendered = encoder.render(record)
                encoded = rendered.finish(encoder.encode(rendered.texts))
            except RowError as error:
                raise InputError(f"{self.name} cannot read {prompt.example.source}: {error}.") from None
            ids = encoded.prompt + encoded.answers[0]
            inputs = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        else:
            question = "\n\n".join(turn.get("content") or "" for turn in seen_prompt(prompt, answer))
            inputs = dict(
                self._tokenizer(question, answer.transcript, split_special_tokens=True, return_attention_mask=True)
            )
        if (length := len(inputs["input_ids"])) > self._context:
            raise InputError(
                f"{self.name}: {self._path} reads {self._context} tokens, and {prompt.example.source} with its answer "
                f"has {length}. Lower sample.max_tokens (in an evaluation, eval.sample_tokens), or data.max_tokens "
                "with data.overlong=drop."
            )
        return inputs
