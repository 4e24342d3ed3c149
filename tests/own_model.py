"""A user's model class: hand-written attention, no position ids, no keyword arguments and no packing."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class OwnConfig(PreTrainedConfig):
    model_type = "own_model"

    def __init__(self, vocab_size=64, hidden_size=16, block_size=64, **kwargs):
        super().__init__(vocab_size=vocab_size, hidden_size=hidden_size, block_size=block_size, **kwargs)


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.places = nn.Embedding(config.block_size, config.hidden_size)
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids):
        length = input_ids.shape[1]
        states = self.words(input_ids) + self.places(torch.arange(length))
        query, key, value = self.qkv(states).chunk(3, -1)
        scores = (query @ key.mT).masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf)
        return CausalLMOutput(logits=self.out(states + scores.softmax(-1) @ value))


AutoConfig.register("own_model", OwnConfig)
AutoModelForCausalLM.register(OwnConfig, OwnModel)
