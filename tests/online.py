"""Policy-gradient losses written out plainly, one sequence at a time, to replay a run's logged samples."""

import copy
import json

import pytest
import tiny
import torch
import transformers
from runs import SGD, column, weights_in

PROMPTS = [{"prompt": row["prompt"], "wanted": "good"} for row in tiny.pairs(60, 3)]
LR = SGD["lr"]


def graded(prompt, answer, row):
    """Seldom tied, and sometimes."""
    return answer.startswith(row["wanted"]) + len(answer.split()) // 4 / 10


def samples_of(run):
    return [json.loads(line) for line in (run.path / "samples.jsonl").read_text().splitlines()]


def sequences(row, answer):
    """The context and the tokens of each run of scored tokens."""
    tokens, scored = answer["token_ids"], answer.get("scored") or [True] * len(answer["token_ids"])
    branches, context, turns = dict(answer.get("branches", [])), list(row["prompt_ids"]), []
    for place, token in enumerate(tokens):
        if place in branches:
            context = context[: len(row["prompt_ids"]) + branches[place]]
        if scored[place] and (place == 0 or not scored[place - 1] or place in branches):
            turns.append((list(context), []))
        if scored[place]:
            turns[-1][1].append(token)
        context.append(token)
    return turns


def token_logps(model, row, answer, temperature=1.0, top_p=1.0, **_):
    found = []
    for context, tokens in sequences(row, answer):
        logits = model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1] / temperature
        if top_p < 1:
            chances, order = logits.detach().softmax(-1).sort(descending=True)
            dropped = torch.zeros_like(logits, dtype=torch.bool).scatter(1, order, chances.cumsum(1) - chances >= top_p)
            dropped[range(len(tokens)), tokens] = False
            logits = logits.masked_fill(dropped, -torch.inf)
        found.append(logits.log_softmax(-1)[range(len(tokens)), tokens])
    return torch.cat(found)


def plain_loss(model, old_model, start, rows, name, sample, beta=0.0, epsilon=None, masks=False):
    losses, lengths = [], []
    for row in rows:
        with torch.no_grad():
            old, first = ([token_logps(one, row, a, **sample) for a in row["answers"]] for one in (old_model, start))
        rewards = torch.tensor([answer["reward"] for answer in row["answers"]], dtype=torch.float64)
        if name == "rloo":
            rewards = rewards - beta * torch.stack([(a - b).sum() for a, b in zip(old, first, strict=True)])
            advantages = rewards - (rewards.sum() - rewards) / (len(rewards) - 1)
        else:
            advantages = (rewards - rewards.mean()) / (1 if name == "dr_grpo" else rewards.std() + 1e-4)
        for answer, before, reference, advantage in zip(row["answers"], old, first, advantages.float(), strict=True):
            logps = token_logps(model, row, answer, **sample)
            change = logps - before
            ratio = {"gspo": change.mean(), "rloo": change.sum()}.get(name, change).exp().expand(len(logps))
            low, high = (epsilon, epsilon) if epsilon else (3e-4, 4e-4) if name == "gspo" else (0.2, 0.2)
            loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
            if name == "cispo":
                loss = -ratio.detach().clamp(max=5) * advantage * logps
            if name != "rloo":
                loss = loss + beta * change.exp() * ((reference - logps).exp() - (reference - logps) - 1)
            counts = answer["ended"] or not masks
            losses.append(loss * counts)
            lengths.append(len(logps) * counts)
    if name in ("gspo", "rloo"):
        return torch.stack([loss.mean() for loss in losses]).mean()
    return torch.cat(losses).sum() / (len(losses) * sample["max_tokens"] if name == "dr_grpo" else sum(lengths))


def replayed(run, start_folder, name="grpo", sample=(), iterations=1, **settings):
    """SGD in fp32 on the logged samples: its losses and gradient norms, and how the run's and its own weights moved."""
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    start = transformers.AutoModelForCausalLM.from_pretrained(start_folder, **options)
    model, rows, losses, norms = copy.deepcopy(start), samples_of(run), [], []
    for step in column(run, "step"):
        if (step - 1) % iterations == 0:
            old = copy.deepcopy(model)
        loss = plain_loss(
            model, old, start, [row for row in rows if row["step"] == step], name, dict(sample), **settings
        )
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        losses.append(loss.item())
        norms.append(torch.cat([gradient.flatten() for gradient in gradients]).norm().item())
        with torch.no_grad():
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight -= LR * gradient
    found, expected, before = weights_in(run.model_path), model.state_dict(), start.state_dict()
    found = {key: weight for key, weight in found.items() if key in expected}
    return losses, norms, [{key: weights[key] - before[key] for key in found} for weights in (found, expected)]


def assert_replays(run, start_folder, *arguments, **settings):
    """SGD on the logged samples gives the run's losses, gradient norms and weights."""
    losses, norms, moves = replayed(run, start_folder, *arguments, **settings)
    assert norms[0] > 0
    assert column(run, "loss") == pytest.approx(losses, abs=2e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=5e-4)
    tiny.assert_close_tensors(*moves, tolerance=2e-3)


def save_with_large_activations(speaker, folder):
    """Save `speaker` with keys of 170 and queries of 60 in one dimension, and logits of 10 to 20.

    Qwen2.5 has such keys, and most real models such logits. bf16 keeps those only to 1/8.
    """
    rope = {"rope_type": "default", "rope_theta": 1e12}  # so that the large dimension hardly turns
    options = {"attention_bias": True, "rope_parameters": rope, "tie_word_embeddings": False}
    start, model = transformers.AutoModelForCausalLM.from_pretrained(speaker), tiny.model(**options)
    model.load_state_dict(start.state_dict(), strict=False)
    with torch.no_grad():
        for layer in model.model.layers:
            for projection, size in ((layer.self_attn.k_proj, 170), (layer.self_attn.q_proj, 60)):
                projection.weight[7::8], projection.bias[7::8] = 0, size
        model.lm_head.weight += 3  # every logit moves alike, so no probability changes
    model.to(torch.bfloat16).float().save_pretrained(folder)  # in fp32, so that a run's result shows its whole update
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
