"""Training on an agent's logs equals the plain computation, which takes one sequence a turn."""

import pytest
import tiny
import torch
from data_helpers import assistant, user
from runs import SGD, column, weights_in
from torch.nn.functional import logsigmoid

import preftune

TURNS = (
    "<s>{% for m in messages %}<{{ 'system' if m.role == 'tool' else m.role }}> SAID "
    "{% for call in m.tool_calls %}w50 {{ call.function.name }} {{ call.function.arguments.values() | join }} "
    "{% endfor %}{{ 'w51 ' * (m.role == 'tool') }}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
TEMPLATES = {
    "appends": TURNS.replace("SAID", "{{ m.content }}"),
    "drops earlier thoughts": TURNS.replace("SAID", "{{ m.content if loop.last else m.content.split('w0')[-1] }}"),
}
COLUMNS = {"group": "task", "reward": "score"}


def step(said, tool, found):
    call = {"type": "function", "function": {"name": tool, "arguments": {"at": "w9"}}}
    return [assistant(said, tool_calls=[call]), {"role": "tool", "content": found}]


def attempt(task, score, *turns, wording="w1"):
    return {"task": task, "score": score, "messages": [user(f"w4{task} {wording}"), *turns]}


ROWS = [
    attempt(0, 3, *step("w2 w0 w3", "w4", "w5 w6"), *step("w7 w0", "w8", "w10"), assistant("w11 w0 good")),
    attempt(1, 0, assistant("bad")),
    attempt(0, 0, *step("w2 w0 w3", "w4", "w5 w6"), *step("w12 w0 w13", "w14", "w15")),
    attempt(1, 3, *step("w16 w0", "w17", "w18"), assistant("good")),
    attempt(0, 1, *step("w19", "w4", "w20"), assistant("w21 w0 w22"), user("w23"), assistant("bad"), wording="w24 w25"),
]
PAIRS = [[(0, 2), (0, 4), (4, 2)], [(3, 1)]]  # of each task
GOOD = torch.tensor([row["score"] == 3 for row in ROWS])


def turn_logps(model, tokenizer, chat):
    found = []
    for place, turn in enumerate(chat):
        if turn["role"] == "assistant":
            before = tokenizer.apply_chat_template(chat[:place], add_generation_prompt=True, return_dict=False)
            alone = tokenizer.apply_chat_template([turn], return_dict=False)[2:]
            found.append(tiny.plain_token_logps(model, before, alone))
    return torch.cat(found)


def over_pairs(loss):
    return sum(sum(loss(*pair) for pair in pairs) / len(pairs) for pairs in PAIRS) / len(PAIRS)


def plain_loss(objective, logps):
    sums = torch.stack([one.sum() for one in logps])
    rewards = 0.1 * (sums - sums.detach())
    if objective == "sft":
        return -torch.cat([one for one, good in zip(logps, GOOD, strict=True) if good]).mean()
    if objective == "kto":
        return torch.sigmoid(torch.where(GOOD, -rewards, rewards)).mean()
    if objective == "simpo":
        return over_pairs(lambda better, worse: -logsigmoid(2 * (logps[better].mean() - logps[worse].mean()) - 0.5))
    return over_pairs(lambda better, worse: -logsigmoid(rewards[better] - rewards[worse]))


@pytest.fixture
def train_on_logs(train, tmp_path):
    def run(objective, template="drops earlier thoughts", **settings):
        data = {
            "path": tiny.write_rows(tmp_path / "logs.jsonl", ROWS),
            "columns": COLUMNS,
            "template": TEMPLATES[template],
        }
        return train(data=data, objective=objective, **{"optim": SGD, "train": {"batch_size": 8}} | settings)

    return run


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto", "sft"])
def test_loss_and_gradient_equal_one_sequence_a_turn(train_on_logs, objective, template):
    spec = {"name": objective} | ({"beta": 2, "gamma": 0.5} if objective == "simpo" else {})
    run = train_on_logs(spec, template, optim=SGD | {"lr": 1.0, "warmup": 0})
    model, tokenizer = tiny.model(tie_word_embeddings=True), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES[template]
    loss = plain_loss(objective, [turn_logps(model, tokenizer, row["messages"]) for row in ROWS])
    loss.backward()
    assert column(run, "loss") == pytest.approx([loss.item()], abs=1e-5)
    before, after = model.state_dict(), weights_in(run.path / "model")
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    tiny.assert_close_tensors({name: before[name] - after[name] for name in expected}, expected)


@pytest.mark.parametrize("objective", ["ipo", "orpo", "plackett_luce", "rpo_bwd_kl", "reward_model"])
def test_other_objectives_learn_from_logs(train_on_logs, objective):
    losses = column(train_on_logs(objective, optim={"lr": 1e-3}, train={"batch_size": 8, "max_steps": 3}), "loss")
    assert losses[-1] < losses[0]


def test_eval_reads_the_logs_as_the_run_did(train_on_logs):
    run = train_on_logs("kto", eval={"holdout": 0.5, "samples": 0})
    found = preftune.evaluate(run.path)
    assert (found["prompts"], found["examples"]) in ((1, 2), (1, 3))
