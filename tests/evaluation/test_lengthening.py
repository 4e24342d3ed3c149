"""A limit on tokens decides no comparison, and sound reasoning is no loop."""

import pytest
from evaluation.scripted import filler, prompt_of, scripted

from preftune.evaluation.lengthening import with_whole_answers
from preftune.evaluation.samples import Samples, loops
from preftune.evaluation.settings import Sampling

PROMPTS = [prompt_of({"prompt": number}) for number in range(4)]


def lengths(start, tuned, sampling):
    models = [scripted(lambda prompt, words=words: filler(words[prompt.form["prompt"]])) for words in (start, tuned)]
    samples = Samples(*(model.sample(PROMPTS, sampling) for model in models))
    samples = with_whole_answers(samples, *models, PROMPTS, sampling)
    return [[len(one.text.split()) for one in side] for side in (samples.before, samples.after)]


def test_both_models_answers_get_room_to_end():
    assert lengths([5, 600, 600, 3000], [700, 5, 700, 5], Sampling(512)) == [[5, 600, 600, 2048], [700, 5, 700, 5]]


def test_a_low_limit_stands_only_where_it_cuts_off_both_answers():
    assert lengths([5, 600, 600, 5], [700, 5, 700, 5], Sampling(32)) == [[5, 600, 32, 5], [700, 5, 32, 5]]


def test_a_hard_limit_stands():
    assert lengths([5, 600, 600, 5], [700, 5, 5, 5], Sampling(32, is_fixed=True)) == [[5, 32, 32, 5], [32, 5, 5, 5]]


@pytest.mark.parametrize("steps", [8, 15, 30, 100])
def test_steps_that_are_worded_alike_are_no_loop_and_the_same_step_is(steps):
    def sample(number):
        lines = (
            f"Now v is {number(n)} , which is above the limit , so t becomes {7 * number(n)} ." for n in range(steps)
        )
        return scripted(lambda prompt: " ".join(lines)).sample(PROMPTS[:1], Sampling(2000))

    samples = Samples(sample(lambda n: n), sample(lambda n: 1))
    assert samples.measures()["looping"].tolist() == [[False], [True]]
    assert (loops(samples.before[0]), loops(samples.after[0])) == (False, True)
