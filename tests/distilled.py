"""Distillation and mixtures written out plainly, one sequence at a time and with full logits."""

import copy

import pytest
import tiny
import torch
import transformers
from online import sequences
from runs import SGD, column, weights_in

CHATS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in tiny.pairs(12, 5)]
IN_ORDER = {"optim": SGD, "eval": {"holdout": 0, "skills": False}}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def teacher_in(folder, **settings):
    """Wider and deeper than the student, with a sharper distribution."""
    shape = {"hidden_size": 48, "num_hidden_layers": 3, "initializer_range": 0.3}
    return tiny.saved_model(folder, seed=7, **shape | settings)


def prompt_ids(text):
    chat = [{"role": "user", "content": text}]
    return tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def as_sampled(row, side="completion"):
    """A file's row in the form of samples.jsonl."""
    answer = tiny.tokenizer().encode(f"{row[side]} </s>", add_special_tokens=False)
    return row | {"prompt_ids": prompt_ids(row["prompt"]), "answers": [{"token_ids": answer}]}


def logits_of(model, row, answer):
    turns = sequences(row, answer)
    return torch.cat([model(torch.tensor([before + own])).logits[0, len(before) - 1 : -1] for before, own in turns])


def divergences(student, teacher, row, answer, beta=1.0, temperature=1.0, context=None, top_k=None):
    seen = row | ({"prompt_ids": prompt_ids(f"{row['prompt']}\n\n{context}")} if context else {})
    ours, theirs = logits_of(student, row, answer), logits_of(teacher, seen, answer).detach()
    width = min(ours.shape[1], theirs.shape[1])
    p, q = ((logits[:, :width].double() / temperature).softmax(1) for logits in (ours, theirs))
    if top_k:
        best = q.topk(top_k).indices
        p, q = (torch.cat([own, 1 - own.sum(1, keepdim=True)], 1) for own in (p.gather(1, best), q.gather(1, best)))

    def kl(first, second):
        return (first * (first / second).log()).sum(1)

    if beta in (0, 1):
        return kl(p, q) if beta == 1 else kl(q, p)
    mixture = beta * q + (1 - beta) * p
    return beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)


def distill_loss(student, teacher, rows, contexts=None, **settings):
    every = [
        divergences(student, teacher, row, answer, context=(contexts or {}).get(row.get("prompt")), **settings)
        for row in rows
        for answer in row["answers"]
    ]
    return torch.cat(every).mean()


def answer_logps(model, row, side):
    own = as_sampled(row, side)
    return tiny.plain_token_logps(model, own["prompt_ids"], own["answers"][0]["token_ids"])


def sft_loss(model, rows):
    return -torch.cat([answer_logps(model, row, "completion") for row in rows]).mean()


def answers_nll(model, rows):
    """The mean over the tokens of rows in the sampled form."""
    answers = [(row, answer) for row in rows for answer in row["answers"]]
    logits = torch.cat([logits_of(model, row, answer) for row, answer in answers])
    return torch.nn.functional.cross_entropy(
        logits, torch.tensor([id for _, one in answers for id in one["token_ids"]])
    )


def dpo_loss(model, start, rows):
    def ratio(row, side):
        return answer_logps(model, row, side).sum() - answer_logps(start, row, side).sum().detach()

    margins = torch.stack([ratio(row, "chosen") - ratio(row, "rejected") for row in rows])
    return -torch.nn.functional.logsigmoid(0.1 * margins).mean()


def batch_of(rows, step, size):
    """In file order, starting again when they run out."""
    first = (step - 1) % -(-len(rows) // size) * size
    return rows[first : first + size]


def sgd(start_folder, steps, losses_of):
    """`losses_of(model, start, step)` gives each metric's weight and loss. Returns the lines and the weights' moves."""
    start, lines = load(start_folder), []
    model = copy.deepcopy(start)
    for step in range(1, steps + 1):
        losses = losses_of(model, start, step)
        gradients = torch.autograd.grad(
            sum(weight * loss for weight, loss in losses.values()), list(model.parameters())
        )
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
        lines.append({name: loss.item() for name, (_, loss) in losses.items()} | {"grad_norm": norm})
        with torch.no_grad():
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight -= SGD["lr"] * gradient
    return lines, {name: weight - start.state_dict()[name] for name, weight in model.state_dict().items()}


def assert_moved(folder, start_folder, moves):
    before = load(start_folder).state_dict()
    found = {name: weight - before[name] for name, weight in weights_in(folder).items()}
    tiny.assert_close_tensors(found, {name: moves[name] for name in found}, 2e-3)


def assert_follows(run, start_folder, losses_of):
    """The run's losses, gradient norms and weights are those of plain SGD."""
    lines, moves = sgd(start_folder, len(column(run, "step")), losses_of)
    assert lines[-1]["grad_norm"] > 1e-3
    for name in lines[0]:
        assert column(run, name) == pytest.approx([line[name] for line in lines], rel=5e-4, abs=2e-6), name
    assert_moved(run.model_path, start_folder, moves)
