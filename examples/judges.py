"""Checkable rewards. From the project's root, their names are `examples.judges:correct` and so on."""

import re


def correct(prompt, final_answer, row):
    """1 if the final answer names the right word and no other word of the list, else 0."""
    words = set(re.findall(r"[a-z]+", final_answer.lower()))
    return float(row["answer"] in words and words.isdisjoint(row["others"]))


def has_sum(prompt, final_answer, row):
    """1 if the last number in the final answer is the right one, else 0. It is for `data/sums.jsonl`."""
    return float(re.findall(r"\d+", final_answer)[-1:] == [str(row["answer"])])
