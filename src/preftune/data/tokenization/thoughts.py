"""Renders a turn as the model writes it, for templates that strip a finished turn's thought or its opening tag."""

from __future__ import annotations

from preftune.data.formats.records import THOUGHT_KEYS, Message, Record
from preftune.data.io.rows import RowError
from preftune.data.tokenization.chat_template import SAMPLE_ANSWER, THINK_TAGS, ChatTemplate
from preftune.data.tokenization.coverage import Coverage


def with_thought(
    template: ChatTemplate, coverage: Coverage, history: list[Message], turn: Message, opening: str, record: Record
) -> str:
    """Return the text of `history` and `turn`, keeping the turn's thought.

    `opening` is `history` with the generation prompt.
    """
    bare = {key: value for key, value in turn.items() if key not in THOUGHT_KEYS} | SAMPLE_ANSWER
    written = template.render([*history, bare], record)
    if "lost_text" in coverage.findings([*history, bare], len(history), written, record):
        lost = "its tool calls, or the text beside them" if "tool_calls" in turn else "its text"
        raise RowError(
            f"the chat template cannot write an answer: it drops {lost}. "
            "Set data.template to one that writes them, or put them in `content` as the model should write them"
        )
    said = turn["content"]
    if thought := next((turn[key] for key in THOUGHT_KEYS if turn.get(key)), None):
        if template.thought_tags is None or not isinstance(thought, str):
            raise RowError(
                "an answer has a thought, and the chat template has no way to write one. "
                "Put it in `content` as the model should write it, or remove it"
            )
        said = thought.strip().join(template.thought_tags) + said

    lead, _, rest = written.rpartition(SAMPLE_ANSWER["content"])
    tags = template.thought_tags or THINK_TAGS
    begin, end = (tag.strip() for tag in tags)
    # The turn follows the generation prompt and any header after it, unless that has closed an empty thought.
    starts = [lead, opening] if lead.startswith(opening) else [opening, lead]
    start = next((text for text in starts if not text.rstrip().endswith(end)), None)
    if start is None:
        raise RowError(
            "an answer has a thought, and the chat template closes the thought before the model writes. "
            "Turn thinking on in the row's `chat_template_kwargs`, or remove the thought"
        )
    if start.rstrip().endswith(begin) and said.lstrip().startswith(begin):
        said = said.lstrip().removeprefix(begin)
        said = said.lstrip() if start[-1].isspace() else said
    elif start.rstrip().endswith(begin) and end not in said:  # the model must close the thought that was opened for it
        said = tags[1] + said
    return start + said + rest
