"""Where each assistant turn of an answer lies in the rendered chat."""

from __future__ import annotations

from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.io.values import common_prefix_length
from preftune.data.tokenization.chat_template import SAMPLE_ANSWER, ChatTemplate
from preftune.data.tokenization.dialect import QUESTION

Span = tuple[int, int]
MAX_FULL_RENDERINGS = 64  # turns of one answer that are each found by rendering the whole chat again
_SHORT_ANSWER = 4  # assistant turns


def assistant_spans(
    template: ChatTemplate, turns: list[Message], first: int, whole: str, record: Record
) -> dict[int, Span]:
    """Return the span of each assistant turn from `first` on in `whole`, the rendering of `turns`, by the turn's index.

    Rendering the chat for each turn would take quadratic time. So in a long answer a turn is rendered with its
    neighbours only, and that is used where it gives exactly the text that comes next in `whole`.
    """
    indices = [index for index in range(first, len(turns)) if turns[index]["role"] == "assistant"]
    last_question = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    spans: dict[int, Span] = {}
    renderings = 0
    for number, index in enumerate(indices):
        if len(indices) > _SHORT_ANSWER and 0 < number < len(indices) - 1:
            before, after = indices[number - 1], indices[number + 1]
            # Many templates drop a thought once a later question exists.
            window = [QUESTION, *turns[before : after + 1]]
            if after < last_question:
                window.append(QUESTION)
            if span := _next_span(template, window, 1 + index - before, whole, spans[before][1], record):
                spans[index] = span
                continue
        if (renderings := renderings + 1) > MAX_FULL_RENDERINGS:
            raise RowError(
                f"an answer has {len(indices):,} assistant turns. This chat template writes each by its place in "
                f"the chat, and the limit is then {MAX_FULL_RENDERINGS}. Move the earlier turns into the prompt"
            )
        spans[index] = _span(template, turns, index, whole, record)
    return spans


def _next_span(
    template: ChatTemplate, window: list[Message], index: int, whole: str, cursor: int, record: Record
) -> Span | None:
    """Return the span in `whole` of the window's second assistant turn, given that the first ends at `cursor`, or
    None.
    """
    try:
        text = template.render(window, record)
        _, previous = _span(template, window, 1, text, record)
        start, end = _span(template, window, index, text, record)
    except RowError:
        return None
    if not (previous <= start < end and whole.startswith(text[previous:end], cursor)):
        return None
    return cursor + start - previous, cursor + end - previous


def _span(template: ChatTemplate, turns: list[Message], index: int, whole: str, record: Record) -> Span:
    before = template.render(turns[:index], record, open_turn=True)
    through = template.render(turns[: index + 1], record)
    start, end = len(before), len(through)
    if not (whole.startswith(before) and whole.startswith(through)):
        # The template rewrites turns once others follow: see what changes when this one is replaced.
        other = template.render([*turns[:index], SAMPLE_ANSWER, *turns[index + 1 :]], record)
        if not whole.startswith(before):
            start = common_prefix_length(whole, other)
        if not whole.startswith(through):
            end = len(whole) - common_prefix_length(whole[start:][::-1], other[::-1])
            endings = (template.ending, *template.control_tokens)  # a last turn may close differently
            end += max((len(part) for part in endings if whole.startswith(part, end)), default=0)
    return start, end
