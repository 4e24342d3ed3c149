"""Thoughts and final answers, under the templates of many families."""

import numpy as np
import pytest
from templates import tokenizer_for
from trl.chat_template_utils import add_response_schema, parse_response

from preftune.core.types import Example
from preftune.data.prompts import Prompt
from preftune.sampling.config import SampleConfig
from preftune.sampling.judges import Case
from preftune.sampling.judges.arguments import value_of
from preftune.sampling.judges.signature import Signature
from preftune.sampling.local import LocalSampler
from preftune.sampling.thinking import SplitAnswer, ThoughtSplitter, split_without_prompt

# A template, and what its model writes around a thought and an answer.
WRITTEN = {
    "smollm2": "<think>{}</think>{}<|im_end|>",
    "qwen3": "<think>\n{}\n</think>\n\n{}<|im_end|>",
    "qwen3_5_think": "{}\n</think>\n\n{}<|im_end|>",
    "olmo3_think": "{}</think>\n\n{}<|im_end|>",
    "deepseek_r1_distill": "{}\n</think>\n\n{}<\uff5cend\u2581of\u2581sentence\uff5c>",
    "mistral_medium_3_5": "[THINK]{}[/THINK]{}</s>",
    "gemma4": "<|channel>thought\n{}\n<channel|>{}<turn|>",
    "gemma4_v2": "<|channel>{}\n<channel|>{}<turn|>",
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
    "muse_spark": " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>{}<|eot|>",
    "inkling": "<|content_thinking|>{}<|end_message|><|message_model|><|content_text|>{}<|end_message|>",
}


def ids_of(tokenizer, question="Which?", prefill=""):
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text + prefill, add_special_tokens=False)


def split(name, answer, **prompt):
    tokenizer = tokenizer_for(name)
    said = tokenizer.encode(answer, add_special_tokens=False)
    return ThoughtSplitter(tokenizer).split(ids_of(tokenizer, **prompt), said)


@pytest.mark.parametrize(("name", "written"), WRITTEN.items())
def test_an_answer_is_split_wherever_it_is_cut(name, written):
    tokenizer = tokenizer_for(name)
    splitter, prompt = ThoughtSplitter(tokenizer), ids_of(tokenizer)
    said = tokenizer.encode(written.format("Is it 7?", "It is 8."), add_special_tokens=False)
    assert splitter.split(prompt, said) == SplitAnswer("Is it 7?", "It is 8.", False)
    cut = tokenizer.encode(written.partition("{}")[0] + "Is it 7", add_special_tokens=False)
    assert splitter.split(prompt, cut) == SplitAnswer("Is it 7", "", True)
    assert all("It is 8.".startswith(splitter.split(prompt, said[:n]).final_answer) for n in range(len(cut), len(said)))
    assert splitter.expects_thought(prompt) == (name != "smollm2")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", " It is <s>8.<|im_end|>"),
        ("qwen3_5_nothink", " It is 8.<|im_end|>"),
        ("gptoss", "<|channel|>final<|message|> It is 8.<|return|>"),
    ],
)
def test_without_a_thought_all_is_the_answer(name, written):
    assert split(name, written) == SplitAnswer("", " It is 8.", False)


def test_a_template_that_closes_the_thought_expects_none():
    tokenizer = tokenizer_for("qwen3_5_nothink")
    assert not ThoughtSplitter(tokenizer).expects_thought(ids_of(tokenizer))


def test_a_tag_in_the_question_opens_nothing_and_one_in_a_prefill_does():
    assert split("qwen3", "8", question="Reason in <think>") == SplitAnswer("", "8", False)
    assert split("qwen3", " 7</think>8", prefill="<think>\nPerhaps") == SplitAnswer("7", "8", False)
    assert split("qwen3", "8", prefill="<think>\nPerhaps</think>") == SplitAnswer("", "8", False)


def test_a_second_thought_is_no_answer():
    assert split("qwen3", "<think>a</think>8<think>7</think>") == SplitAnswer("a\n\n7", "8", False)
    assert split("qwen3", "<think>a</think>8<think>7") == SplitAnswer("a\n\n7", "", True)


def test_a_base_model_has_no_template():
    tokenizer = tokenizer_for("smollm2")
    tokenizer.chat_template = None
    prompt, said = (tokenizer.encode(text) for text in ("Use <think> and </think>. A: <think>", "7</think> 8\n"))
    assert ThoughtSplitter(tokenizer, stops=said[-1:]).split(prompt, said) == SplitAnswer("7", "8", False)


def test_a_lone_closing_tag_ends_a_thought_where_the_prompt_is_unknown():
    assert (
        split_without_prompt("7</think>8") == split_without_prompt("<think>7</think>8") == SplitAnswer("7", "8", False)
    )


@pytest.mark.parametrize("has_response_template", [False, True])
@pytest.mark.parametrize("written", ["<think>\n7\n</think>\n\n8<|im_start|>.", "<tool_call>{</tool_call>"])
def test_a_function_of_trls_gets_the_message_that_trl_would_pass(has_response_template, written):
    tokenizer = tokenizer_for("qwen3")
    before, said = ids_of(tokenizer), tokenizer.encode(written + "<|im_end|>")
    expected = {"role": "assistant", "content": tokenizer.decode(said, skip_special_tokens=True)}
    if has_response_template:
        expected = parse_response(add_response_schema(tokenizer), said, prefix=before)
    prompt = Prompt(Example(np.array(before), ()), 1, {"prompt": [{"role": "user", "content": "Which?"}]}, {})
    sample = LocalSampler(SampleConfig(), tokenizer, said[-1:]).decoded(prompt, said)
    assert value_of("answer", Case(prompt, (sample,)), Signature(answer_form="as_prompt")) == [expected]
    assert sample.text == written
