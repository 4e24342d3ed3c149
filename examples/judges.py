"""A checkable reward for `data/prompts.jsonl`. From the project's root, its name is `examples.judges:correct`."""

import re


def correct(prompt, final_answer, row):
    """1 if the final answer names the right word and no other word of the list, else 0."""
    words = set(re.findall(r"[a-z]+", final_answer.lower()))
    return float(row["answer"] in words and words.isdisjoint(row["others"]))
