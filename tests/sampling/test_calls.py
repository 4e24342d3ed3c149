"""Tool calls read back as they were written, under every chat template that TRL ships, whatever a model writes."""

import json
import random
from collections import Counter
from typing import Any

import pytest
import transformers
import trl
from scripted import CALL, add, environment_for, played
from templates import FOLDER, stops_of, tokenizer_for

from preftune import InputError
from preftune.data.formats.records import Record
from preftune.sampling.episodes.calls import Call
from preftune.sampling.episodes.response_template import add_response_template
from preftune.sampling.episodes.turn_format import assistant
from preftune.sampling.rows import json_line

WITH_CALLS = [
    file.stem
    for file in sorted(FOLDER.glob("*.jinja"))
    if not file.stem.endswith("_training") and "tool_calls" in file.read_text(encoding="utf-8")
]
# One of each form.
FORMS = ["qwen3", "qwen3_coder_v2", "glm4_7", "llama3_1", "gptoss", "mistral_medium_3_5", "deepseekv4_1_flash"]
FORMS += ["gemma4", "lfm2_2_5", "lfm2_2_5_v4", "olmo3_instruct", "inkling", "muse_spark"]
TEXTS = ["print(7)", "x = {'a': [1, \"b\"]}, (2)\n\tf('c', d='e')\n", " \\n \\ é😀 <b>&amp;", "", "12", "true", "[1]"]
VALUES = [{"text": text} for text in TEXTS] + [
    {"text": "a", "words": ["oak", 'it\'s, "elm"\n]'], "table": {"k k": {"n": [1, None, True]}, "e": {}}},
    {"text": "b", "count": -3, "share": 0.25, "flag": False, "words": [], "note": None, "anything": [1]},
    {"text": "c", "share": 1e-7, "flag": True, "note": "5", "anything": "word"},
]


def keeper(kept):
    def keep(
        text: str,
        words: list[str] = (),
        table: dict[str, Any] = (),
        count: int = (),
        share: float = (),
        flag: bool = (),
        note: str | None = (),
        anything: Any = (),
    ) -> str:
        """Keep values.

        Args:
            text: A text.
            words: Words.
            table: A table.
            count: A count.
            share: A share.
            flag: A flag.
            note: A note.
            anything: Anything.
        """
        kept.append({key: value for key, value in locals().items() if value != () and key != "kept"})
        return "Kept."

    return keep


def rest() -> str:
    """Do nothing."""
    return "Rested."


def as_written(environment, *calls, text=""):
    return "".join(environment.form.rendered(assistant(text, calls), Record(None, []))[1:])


def outcome(name, tokenizer=None):
    """Play an episode in which the model writes each call as the template does."""
    kept = []
    try:
        environment = environment_for(name, [keeper(kept), rest], tokenizer=tokenizer)
        calls = [Call("rest", {}), *(Call("keep", values) for values in VALUES)]
        turns = [calls] if environment.form.call_format.takes_several else [[call] for call in calls]
        written = [*(as_written(environment, *turn) for turn in turns), as_written(environment, text="Done.")]
        sample, *_ = played(written, environment=environment)
    except InputError:
        return "refused"
    is_equal = json.dumps(kept, sort_keys=True) == json.dumps(VALUES, sort_keys=True)
    counts = sample.episode["calls"], sample.episode["errors"], sample.messages[0]["content"], sample.text.strip()
    return "right" if is_equal and counts == (len(calls), 0, "", "Done.") else f"misread: {kept} {counts}"


def test_no_template_misreads_its_own_calls():
    outcomes = {name: outcome(name) for name in WITH_CALLS}
    assert {name: found for name, found in outcomes.items() if found.startswith("misread")} == {}
    print(dict(Counter(outcomes.values())))
    assert Counter(outcomes.values())["right"] >= 70


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "lfm2_2_5_v3", "gemma4", "glm4_7", "gptoss", "llama3_1"])
def test_a_response_template_reads_the_calls_unless_it_misreads_them(name):
    tokenizer = trl.chat_template_utils.add_response_schema(tokenizer_for(name))
    assert outcome(name, tokenizer) == "right"
    assert environment_for(name, [rest], tokenizer=tokenizer).form.response_template


def test_a_token_that_ends_each_message_of_a_turn_does_not_end_the_turn():
    kept = []
    environment = environment_for("inkling", [keeper(kept)])
    assert environment.form.decode(environment.form.stops) == "<|content_model_end_sampling|>"
    call = 'keep<|content_invoke_tool_json|>{"name":"keep","args":{"text":"a"}}<|end_message|>'
    turns = [f"<|content_thinking|>Hm.<|end_message|><|message_model|>{call}", "<|content_text|>Done.<|end_message|>"]
    sample, *_ = played(turns, environment=environment)
    assert (kept, sample.messages[0]["reasoning_content"], sample.text) == ([{"text": "a"}], "Hm.", "Done.")


def test_a_template_that_spoils_a_value_is_refused_at_the_start():
    tokenizer = tokenizer_for("qwen3_coder")
    tokenizer.chat_template = tokenizer.chat_template.replace("{{- args_value }}", "{{- args_value|trim }}")
    with pytest.raises(
        InputError, match=r"can be read back: in a call of `add`, label='  if.* comes back as 'if.*data.template"
    ):
        environment_for(tokenizer=tokenizer)


@pytest.mark.parametrize("name", FORMS)
def test_an_unknown_tool_is_named_and_words_before_a_call_are_kept(name):
    environment = environment_for(name)
    text = (
        "" if name in ("llama3_1", "gptoss", "gemma4", "muse_spark") else "Let me see."
    )  # these do not write it there
    turns = [as_written(environment, Call("subtract", {"first": 1}), text=text), "Done."]
    sample, *_ = played(turns, environment=environment)
    assert "There is no tool subtract. The tools are: add." in sample.messages[1]["content"]
    assert sample.messages[0]["content"] == text


@pytest.mark.parametrize("has_response_template", [False, True])
def test_an_unknown_tool_is_named_whatever_its_arguments(has_response_template):
    tokenizer = tokenizer_for("qwen3")
    if has_response_template:
        trl.chat_template_utils.add_response_schema(tokenizer)
    sample, *_ = played([CALL % ("web search", "{}"), CALL % ("look", "[1]"), "Done."], tokenizer=tokenizer)
    assert "no tool web search" in sample.messages[1]["content"]
    assert "no tool look" in sample.messages[3]["content"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "olmo3_instruct"])
def test_a_marker_inside_a_value_is_text(name):
    kept = []
    environment = environment_for(name, [keeper(kept)])
    text = environment.form.call_format.marker + "</tool_call></function_calls><tool_call|>"
    played([as_written(environment, Call("keep", {"text": text})), "Done."], environment=environment)
    assert kept == [{"text": text}]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "lfm2_2_5", "olmo3_instruct"])
@pytest.mark.parametrize(
    "value",
    ["[" * 600 + "]" * 600, "[" * 100 + "]" * 100, "1e999", '["\\ud800"]', "0x" + "f" * 4000, "{1, 2}", "exit()"],
    ids=["very deep", "deep", "infinite", "surrogate", "huge", "set", "code"],
)
def test_a_value_that_no_file_could_hold_never_reaches_a_tool(name, value):
    kept = []
    environment = environment_for(name, [keeper(kept)])
    turn = as_written(environment, Call("keep", {"text": "a", "count": 12345})).replace("12345", value)
    sample, *_ = played([turn, "Done."], environment=environment, max_tokens=9000)
    # Where text has no quotes, what is no literal is text.
    assert kept == [] or (name, kept) == ("qwen3_coder", [{"text": "a", "count": value}])
    assert sample.ended
    json.dumps(sample.messages, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("name", FORMS)
def test_damaged_calls_never_end_the_run(name):
    environment, rng = environment_for(name, [add], max_turns=12), random.Random(0)
    tokenizer = environment.form.tokenizer
    whole = tokenizer.encode(as_written(environment, Call("add", {"first": 1, "label": "x"})), add_special_tokens=False)
    stops = tokenizer.convert_tokens_to_ids(stops_of(name))
    noise = [token for token in [*tokenizer.added_tokens_decoder, *whole, *range(0, 256, 9)] if token not in stops]
    errors = 0
    for _ in range(6):
        turns = [list(whole) for _ in range(12)]
        for turn in turns:
            at = rng.randrange(len(turn) - 1)
            turn[at : at + rng.randrange(2)] = rng.choices(noise, k=rng.randrange(3))
        sample, *_ = played(turns, environment=environment)
        errors += sample.episode["errors"]
        assert json.loads(json_line({"messages": sample.messages})) == {"messages": sample.messages}
    assert errors > 0


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7", "mistral_medium_3_5", "gemma4", "lfm2_2_5_v4"])
def test_a_saved_tokenizer_parses_its_calls_with_transformers_alone(name, tmp_path):
    environment = environment_for(name)
    environment.form.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": environment.form.stops}))
    add_response_template(tmp_path)
    tokenizer, arguments = transformers.AutoTokenizer.from_pretrained(tmp_path), {"first": 2, "label": " f(7)\n"}
    turn = assistant("", [Call("add", arguments)] * 2) | {"reasoning_content": "Hm."}
    opening, text, stop = environment.form.rendered(turn, Record(None, []))
    parsed = tokenizer.parse_response(text + stop, prefix=opening, tools=[add])
    assert [call["function"] for call in parsed["tool_calls"]] == [{"name": "add", "arguments": arguments}] * 2
    assert parsed["reasoning_content"] == "Hm."


@pytest.mark.parametrize(("name", "own"), [("olmo3_instruct", None), ("smollm2", None), ("qwen3", {"fields": {}})])
def test_a_tokenizer_is_left_alone_if_its_form_is_unknown_or_it_has_a_response_template(name, own, tmp_path):
    tokenizer = tokenizer_for(name)
    tokenizer.response_template = own
    tokenizer.save_pretrained(tmp_path)
    before = (tmp_path / "tokenizer_config.json").read_bytes()
    add_response_template(tmp_path)
    assert (tmp_path / "tokenizer_config.json").read_bytes() == before
