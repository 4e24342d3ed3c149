"""Files to examples: containers, layouts, templates, the audit and the order of an epoch."""

from preftune.data.checking import check
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus, shared_prompts
from preftune.data.drawing import render_check
from preftune.data.order import epoch_order, split_holdout
from preftune.data.preparing import prepare
from preftune.data.summary import announce
from preftune.data.template import custom_template

__all__ = [
    "Corpus",
    "DataConfig",
    "announce",
    "check",
    "custom_template",
    "epoch_order",
    "prepare",
    "render_check",
    "shared_prompts",
    "split_holdout",
]
