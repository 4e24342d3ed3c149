"""Finds where the prompt ends in two texts that each hold it and an answer."""

from __future__ import annotations

import re
import unicodedata

from preftune.data.io.values import common_prefix_length

# A label opens a turn at a line's start, or after a sentence. `Plan A:` is only text.
_OPENING = re.compile(
    r"<\|im_start\|>assistant\n|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n|\[/INST\]"
    r"|<\|assistant\|>\n?|<extra_id_1>Assistant\n|(?<!\S)(?:Assistant|ASSISTANT):\n?"
    r"|(?:^|(?<=[.?!#] ))[ \t]{0,8}(?:Response|Answer|A):\n?",
    re.MULTILINE,
)
# After one of these, an opening before it was an earlier turn's, or the first of several options.
_PROMPT_GOES_ON = re.compile(
    r"<\|im_start\|>user|user<\|end_header_id\|>|<start_of_turn>user|\[INST\]|<\|user\|>|<extra_id_1>User"
    r"|(?:^|(?<=[.?!#] ))[ \t]{0,8}(?:Human|User|USER|Instruction|Question|Q):|(?<!\S)B:",
    re.MULTILINE,
)
# Where to cut, in order of preference: after a sentence or a line, then after a word.
_BOUNDARIES = (
    re.compile(r"""\n|[.?!]["')\u201d]?(?=[ \t])|[\u3002\uff1f\uff01]"""),
    re.compile(r"\S(?=\s)"),
)


def implicit_prompt(one: str, other: str) -> str:
    """Return the common prefix of two texts, cut back to a turn, sentence or word boundary.

    Each text keeps an answer.
    """
    shared = min(common_prefix_length(one, other), len(one.rstrip()) - 1, len(other.rstrip()) - 1)
    if shared <= 0:
        return ""
    # Two texts that go on with different spaces have both ended their word.
    common = one[:shared]
    if one[shared].isspace() and other[shared].isspace():
        common += " "
    for pattern in (_OPENING, *_BOUNDARIES):
        cut = max((found.end() for found in pattern.finditer(common)), default=0)
        if pattern is _OPENING and _PROMPT_GOES_ON.search(common, cut):
            continue
        if common[:cut].strip():
            return common[:cut]
    is_unspaced_script = unicodedata.category(one[shared - 1]) == "Lo"  # as Chinese, Japanese and Thai are
    return one[:shared] if is_unspaced_script else ""
