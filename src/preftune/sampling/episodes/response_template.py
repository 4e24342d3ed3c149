"""Writes a `response_template` into a model's folder, by which transformers and servers parse its tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from preftune.data.formats.records import Record
from preftune.data.io.rows import RowError
from preftune.data.tokenization.chat_template import THINK_TAGS, ChatTemplate
from preftune.data.tokenization.markers import any_of
from preftune.sampling.episodes import call_formats as formats
from preftune.sampling.episodes.call_check import misreading
from preftune.sampling.episodes.calls import Call
from preftune.sampling.episodes.turn_format import TurnFormat, assistant

_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_PARAMETERS: dict[str, Any] = {kind: {"type": kind} for kind in ("string", "integer", "number", "boolean", "array")}
_PARAMETERS["object"] = {"type": "object", "properties": {"key": {"type": "string"}}}
_TRIAL_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    for name, properties in (("first", _PARAMETERS), ("second", {}))
]


def add_response_template(folder: Path) -> None:
    """Add one to the tokenizer in `folder`, if it has none and one is known that reads its calls back."""
    from transformers import AutoTokenizer

    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {"auto_map": None}
    template = folder / "chat_template.jinja"
    if "auto_map" in settings or settings.get("response_template") or not template.exists():
        return  # `auto_map` names the model's own code, which is not run here
    if "tool_calls" not in template.read_text(encoding="utf-8"):
        return
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    generation = folder / "generation_config.json"
    listed = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
    chat = ChatTemplate(tokenizer, None)
    stops = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id}
    stops.add(tokenizer.convert_tokens_to_ids(chat.stop_token) if chat.stop_token else None)
    if found := response_template_for(tokenizer, chat, stops - {None}):
        file.write_text(json.dumps(settings | {"response_template": found}, indent=2) + "\n", encoding="utf-8")


def response_template_for(tokenizer: Any, chat: ChatTemplate, stops: Collection[int]) -> dict[str, Any] | None:
    """Build one from the form in which `chat` writes calls. Return None unless calls and answers read back equal."""
    form = TurnFormat(tokenizer, chat, stops)
    ending = any_of(form.decode([token]) for token in stops)
    if form.call_format is None or (calls := _calls_field(form.call_format, ending)) is None:
        return None
    fields: dict[str, Any] = {"tool_calls": calls, "content": {"close_pattern": rf"(?:{ending})\s*", "content": "text"}}
    if tags := chat.thought_tags:
        thought = {"open": tags[0].strip(), "close_pattern": rf"{re.escape(tags[1].strip())}\s*", "content": "text"}
        fields["reasoning_content"] = thought
    try:
        anchors = _anchors(form)
        form.response_template = {"defaults": {"role": "assistant"}, "start_anchor": anchors, "fields": fields}
        is_right = all(anchors) and not misreading(form, _TRIAL_TOOLS) and _reads_answers(form)
    except RowError:
        return None
    return form.response_template if is_right else None


def _anchors(form: TurnFormat) -> list[str]:
    """Return the last marker before the model's turn with what follows it: after a question, and after a result."""
    calls = assistant("", [Call("second", {})])
    result = {"role": "tool", "name": "second", "tool_call_id": calls["tool_calls"][0]["id"], "content": "Zq"}
    question, tags = {"role": "user", "content": "Zq"}, form.splitter.tags
    thought_tags = rf"(?:(?:{any_of([*tags, *tags.values()])})\s*)+\Z"
    anchors = []
    for turns in ([question], [question, calls, result]):
        text = form.template.render(turns, Record(None, []), open_turn=True).rpartition("Zq")[2]
        found = re.search(r"[<\[][^<\[]*\Z", re.sub(thought_tags, "", text))
        anchors.append(found.group() if found else "")
    return list(dict.fromkeys(anchors))


def _reads_answers(form: TurnFormat) -> bool:
    opening, text, stop = form.rendered(assistant("Yes."), Record(None, []))
    if form.splitter.expects_thought(form.batch.encode([opening])[0]):
        thought_tags = form.template.thought_tags or THINK_TAGS
        lead = "" if opening.rstrip().endswith(thought_tags[0].strip()) else thought_tags[0]
        text = f"{lead}Hm.{thought_tags[1]}{form.without_thought(assistant('Yes.'), Record(None, []))}"
    parsed = form.tokenizer.parse_response(text + stop, form.response_template, prefix=opening)
    thought = "Hm." if "Hm." in text else None
    return (parsed.get("content"), parsed.get("reasoning_content") or None) == ("Yes.", thought)


def _calls_field(form: formats.CallFormat, ending: str) -> dict[str, Any] | None:
    pieces = form.pieces
    field: dict[str, Any] = {"repeats": True, "content": "json", "transform": _NAMED}
    # What the template writes before the first call only, and after the last only.
    first = _optional(pieces.lead.removesuffix(pieces.opener))
    named, last = rf"\s*{first}{re.escape(pieces.opener)}{_NAME}", _optional(pieces.tail[len(pieces.closer) :])
    if isinstance(form, formats.JsonObjects) and form.marker and (closer := pieces.closer.lstrip('"}').strip()):
        call = {"name": f"{{content.{form.name_key}}}", "arguments": f"{{content.{form.arguments_key}}}"}
        field["transform"] = {"type": "function", "function": call}
        return field | {"open_pattern": rf"\s*{re.escape(form.marker)}", "close_pattern": rf"{re.escape(closer)}\s*"}
    if isinstance(form, formats.JsonObjects) and not form.marker:
        opening = rf'\{{"{form.name_key}":\s*"{_NAME}",\s*"{form.arguments_key}":\s*'
        return field | {"open_pattern": opening, "close_pattern": rf"\}}\s*(?:{ending})"}
    if isinstance(form, formats.NamedJson):
        closer = re.escape(pieces.closer.lstrip('"}').strip()) or rf"(?={re.escape(form.marker)}|{ending})"
        before = re.escape(pieces.after_name[: pieces.after_name.rindex("{")])
        return field | {"open_pattern": named + before, "close_pattern": rf"{closer}\s*{last}"}
    if isinstance(form, formats.QuoteTokens):
        field["content_args"] = {"unquoted_keys": True, "string_delims": [[form.quote, form.quote]]}
        return field | {"open_pattern": named, "close_pattern": rf"{re.escape(form.end_tag)}\s*"}
    if isinstance(form, formats.Markup):
        return field | _markup_field(pieces, named, last)
    if type(form) is formats.PythonCalls and form.is_list:
        each = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
        own: dict[str, Any] = {"content": "python-call-list", "transform": each, "transform_each": True}
        return own | {"open": form.marker, "close": form.end_tag}
    return None


def _markup_field(pieces: formats.Pieces, named: str, last: str) -> dict[str, Any]:
    """Return the response template's entry for calls whose arguments are written as markup."""
    key_start = pieces.after_name[pieces.after_name.rfind("<") :]
    value_end = pieces.after_value.removesuffix(key_start).rstrip()
    after_key = formats.loosely(pieces.after_key).replace("true", "(?:true|false)")
    pair = rf"{re.escape(key_start)}(?P<key>[\w.-]+){after_key}(?P<value>.*?){formats.loosely(value_end)}"
    closer = re.escape(pieces.closer.removeprefix(value_end).strip())
    return {
        "open_pattern": named + re.escape(pieces.after_name.removesuffix(key_start).rstrip()) + r"(?![\w.-])",
        "close_pattern": rf"{closer}\s*{last}",
        "content": "xml-inline",
        "content_args": {"tag_pattern": pair, "value_parser": {"name": "text", "args": {"strip": False}}},
    }


def _optional(text: str) -> str:
    return rf"(?:{re.escape(text.strip())}\s*)?" if text.strip() else ""
