"""Turns files into examples: reading, layouts, tokenization, the audit and the order of an epoch."""

from preftune.data.audit.summary import audit_lines
from preftune.data.audit.terminal import render_check
from preftune.data.checking import check
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus, shared_prompts
from preftune.data.io.sources import path_and_split
from preftune.data.order import default_holdout, epoch_order, split_holdout
from preftune.data.preparing import announce, prepare
from preftune.data.tokenization.chat_template import custom_template, is_jinja

__all__ = [
    "Corpus",
    "DataConfig",
    "announce",
    "audit_lines",
    "check",
    "custom_template",
    "default_holdout",
    "epoch_order",
    "is_jinja",
    "path_and_split",
    "prepare",
    "render_check",
    "shared_prompts",
    "split_holdout",
]
