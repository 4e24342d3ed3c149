"""Where preftune warns and goes on in a lesser way. In a test that does not expect it, that would hide a bug."""

import logging
from pathlib import Path

# By the file that warns, and the function if others there warn too, so that rewording a message changes nothing.
PLACES = {
    "plain kernel": ("scoring/kernels/choice.py", None),
    "plain decoder": ("sampling/decoding/check.py", None),
    "built-in decoder": ("sampling/vllm/sampler.py", None),
    "uncompiled": ("scoring/compile_check.py", None),
    "plain path": ("scoring/selfcheck.py", None),
    "smaller packs": ("scoring/memory.py", None),
    "skipped step": ("run/loop.py", None),
    "older checkpoint": ("training/checkpoints.py", None),
    "rebuilt cache": ("scoring/cache.py", "_warn_of_damage"),
    "no tracker": ("training/trackers.py", None),
    "no evaluation": ("run/monitor.py", "_optional"),
    "no samples": ("evaluation/evaluator.py", None),
    "no report": ("saved_eval/storing.py", None),
}


class Fallbacks(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self._seen = {}
        logging.getLogger("preftune").addHandler(self)

    def emit(self, record):
        for kind, (file, function) in PLACES.items():
            if Path(record.pathname).match(file) and function in (None, record.funcName):
                self._seen[kind] = record.getMessage()

    def take(self):
        """The last message of each kind since the last call."""
        seen, self._seen = self._seen, {}
        return seen
