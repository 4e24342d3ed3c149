"""Every objective once more: a whole batch, one number at a time, in the textbook's form.

It shares no code with preftune, and takes no care over overflow.
"""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, exp, log, sigmoid


@dataclass
class Scored:
    policy: Tensor  # for each token
    reference: Tensor
    rank: int | None = None
    label: bool | None = None
    reward: float | None = None
    log_sum_sq: Tensor | None = None
    token: int | None = None


@dataclass
class Item:
    answers: list
    weight: float = 1.0
    logits: Tensor | None = None
    ref_logits: Tensor | None = None


DEFAULTS = {
    "dpop": {"beta_chosen": 0.5, "beta_rejected": 0.1, "penalty": 50},
    "sigmoid_norm": {"length_average": True},
    "ipo": {"length_average": True},
    "exo_pair": {"label_smoothing": 0.001},
    "robust": {"label_smoothing": 0.1},
    "udpo": {"label_smoothing": 4 / 9},
    "simpo": {"beta": 2},
    "cpo": {"sft_weight": 1},
    "orpo": {"sft_weight": 1},
}


def plain_loss(spec, items, mismatch):
    """`mismatch(i, j)` is the log-ratio of the batch's answer j after the prompt of its answer i."""
    if isinstance(spec, list):
        return sum(entry.get("weight", 1) * plain_loss(entry, items, mismatch) for entry in spec)
    name = spec["name"]
    get = (DEFAULTS.get(name, {}) | spec).get
    if name == "sft":
        return nll(get, items)
    if name == "reward_model":
        sums = [[(c.policy.sum(), r.policy.sum()) for c, r in pairs_of(item)] for item in items]
        losses = [[-log(sigmoid(c - r)) + get("center", 0) * (c + r) ** 2 for c, r in own] for own in sums]
        return mean([item.weight * mean(own) for item, own in zip(items, losses, strict=True)])
    if name == "ftpo":
        return ftpo(get, items)
    if name in ("kto", "apo_zero_unpaired"):
        return unpaired(get, items, mismatch if name == "kto" else None)
    if name == "plackett_luce":
        return mean([item.weight * plackett_luce(get, item.answers) for item in items])
    if name == "dpo_final_token":
        items = [Item([item.answers[0], item.answers[-1]], item.weight) for item in items]
    if name in ("aot", "aot_unpaired"):
        preference = aot(name, get, [pair for item in items for pair in pairs_of(item)])
    else:
        shift = 0
        if get("reward_shift"):
            middles = [[sum(ratios(get, *pair)).item() / 2 for pair in pairs_of(item)] for item in items]
            shift = get("beta", 0.1) * fmean(map(fmean, middles))
        losses = [[pair_loss(name, get, *pair, shift) for pair in pairs_of(item)] for item in items]
        preference = mean([item.weight * mean(own) for item, own in zip(items, losses, strict=True)])
    return preference + get("sft_weight", 0) * nll(get, items)


def mean(values):
    return sum(values) / len(values)


def pairs_of(item):
    return [(a, b) for a in item.answers for b in item.answers if a.rank < b.rank]


def ratio(answer):
    return answer.policy.sum() - answer.reference.sum()


def smoothed(get, logit):
    doubt = get("label_smoothing", 0)
    return -(1 - doubt) * log(sigmoid(logit)) - doubt * log(sigmoid(-logit))


def kl(p, q):
    return p * log(p / q) + (1 - p) * log((1 - p) / (1 - q))


def nll(get, items):
    best = []
    for item in items:
        ranks = [answer.rank for answer in item.answers if answer.rank is not None]
        top = min(ranks, default=None)
        best += [(item.weight, a.policy) for a in item.answers if a.rank == top and a.label is not False]
    reduction = get("sft_reduction", "token_mean")
    if reduction == "token_mean":
        return -sum(weight * x.sum() for weight, x in best) / sum(len(x) for _, x in best)
    return -mean([weight * (x.mean() if reduction == "sequence_mean" else x.sum()) for weight, x in best])


def discounted(get, chosen, rejected, values):
    common = min(len(chosen.policy), len(rejected.policy))
    return values[:common].sum() + get("ld_alpha", 1) * values[common:].sum()


def ratios(get, chosen, rejected):
    return [discounted(get, chosen, rejected, x.policy - x.reference) for x in (chosen, rejected)]


def score(get, log_ratio, answer):
    u, alpha = exp(log_ratio), get("f_alpha", 0.5)
    value = {
        "reverse_kl": lambda: log_ratio,
        "forward_kl": lambda: 1 - 1 / u,
        "js_divergence": lambda: log(2 * u / (1 + u)),
        "alpha_divergence": lambda: (u ** (alpha - 1) - 1) / (alpha - 1),
    }[get("f_divergence", "reverse_kl")]()
    return value / len(answer.policy) if get("length_average") else value


def pair_loss(name, get, chosen, rejected, shift):
    beta, doubt = get("beta", 0.1), get("label_smoothing", 0)
    a_c, a_r = ratios(get, chosen, rejected)
    s_c, s_r = score(get, a_c, chosen), score(get, a_r, rejected)
    r_c, r_r = beta * s_c, beta * s_r
    h = r_c - r_r

    def dpo():
        penalty = -get("penalty", 0) * a_c if a_c < -1e-4 else 0
        penalty = penalty / len(chosen.policy) if get("length_average") else penalty
        return smoothed(get, get("beta_chosen", beta) * s_c - get("beta_rejected", beta) * s_r - penalty)

    def udpo():
        q = doubt / (1 - doubt)
        return (1 + q**0.5) / (1 - q**0.5) * log((1 + exp(-h)) / (1 + q * exp(-h)))

    def discopop():
        mix = sigmoid(h / get("discopop_tau", 0.05))
        return (1 - mix) * -log(sigmoid(h)) + mix * exp(-h)

    def gap():
        return h.new_tensor(get("reward_scale", 1) * (chosen.reward - rejected.reward))

    def simpo():
        alpha, x, y = get("alphapo_alpha", 0), chosen.policy.mean(), rejected.policy.mean()
        lead = (exp(-alpha * y) - exp(-alpha * x)) / alpha if alpha else x - y
        return smoothed(get, beta * lead - get("gamma", 0.5))

    def orpo():
        p, q = exp(chosen.policy.mean()), exp(rejected.policy.mean())
        return -beta * log(sigmoid(log(p / (1 - p)) - log(q / (1 - q))))

    loss = {
        **dict.fromkeys(["dpo", "sigmoid", "dpop", "sigmoid_norm", "dpo_final_token"], dpo),
        "hinge": lambda: 1 - h if h < 1 else 0 * h,
        "ipo": lambda: (s_c - s_r - 0.5 / beta) ** 2,
        "exo_pair": lambda: kl(sigmoid(h), h.new_tensor(1 - doubt)),
        "robust": lambda: (-(1 - doubt) * log(sigmoid(h)) + doubt * log(sigmoid(-h))) / (1 - 2 * doubt),
        "udpo": udpo,
        "discopop": discopop,
        "nca_pair": lambda: -log(sigmoid(r_c)) - log(sigmoid(-r_c)) / 2 - log(sigmoid(-r_r)) / 2,
        "bco_pair": lambda: -log(sigmoid(r_c - shift)) - log(sigmoid(shift - r_r)),
        "sppo_hard": lambda: (a_c - 0.5 / beta) ** 2 + (a_r + 0.5 / beta) ** 2,
        "apo_zero": lambda: 1 - sigmoid(r_c) + sigmoid(r_r),
        "apo_down": lambda: sigmoid(r_c) + 1 - sigmoid(h),
        "rpo_bwd_kl": lambda: kl(sigmoid(gap()), sigmoid(h)),
        "rpo_fwd_kl": lambda: kl(sigmoid(h), sigmoid(gap())),
        "rpo_sq": lambda: (h - gap()) ** 2,
        "simpo": simpo,
        "cpo": lambda: smoothed(get, beta * (chosen.policy.sum() - rejected.policy.sum())),
        "orpo": orpo,
    }[name]()
    if get("wpo"):
        loss = loss * math.prod(exp((x.policy - x.log_sum_sq).mean()).item() for x in (chosen, rejected))
    return loss


def aot(name, get, pairs):
    if name == "aot":
        x = [discounted(get, c, r, c.policy) - discounted(get, c, r, r.policy) for c, r in pairs]
        y = [discounted(get, c, r, c.reference) - discounted(get, c, r, r.reference) for c, r in pairs]
    else:
        x, y = zip(*(ratios(get, *pair) for pair in pairs), strict=True)
    return mean([smoothed(get, get("beta", 0.1) * (a - b)) for a, b in zip(sorted(x), sorted(y), strict=True)])


def unpaired(get, items, mismatch):
    rows = [(item.weight, answer) for item in items for answer in item.answers]
    z = 0
    if mismatch and len(rows) > 1:
        z = max(0, fmean(mismatch(i, (i - 1) % len(rows)) for i in range(len(rows))))
    losses = []
    for weight, answer in rows:
        gain = get("beta", 0.1) * (ratio(answer) - z)
        if answer.label or answer.rank == 0:
            losses.append(weight * get("desirable_weight", 1) * (1 - sigmoid(gain)))
        else:
            losses.append(weight * get("undesirable_weight", 1) * (1 - sigmoid(-gain)))
    return mean(losses)


def plackett_luce(get, answers):
    def worth(answer):
        return exp(get("beta", 0.1) * score(get, ratio(answer), answer))

    return -sum(log(worth(a) / (worth(a) + sum(worth(b) for b in answers if b.rank > a.rank))) for a in answers)


def ftpo(get, items):
    clip, preference, others, targets = get("clip_epsilon_logits", 2), [], [], []
    for item in items:
        *chosen, rejected = tokens = [answer.token for answer in item.answers]
        short = [clip - (item.logits[token] - item.logits[rejected]) for token in chosen]
        preference.append(item.weight * mean([(x / clip).clamp(0, 1) * log(1 + exp(x)) for x in short]))
        drift = item.logits - item.ref_logits
        others.append(item.weight * drift[[token not in tokens for token in range(len(drift))]] ** 2)
        targets.append(item.weight * (drift[tokens].abs() - get("tau_mse_target", 0.5)).relu() ** 2)
    tethers = get("lambda_mse", 0.4) * torch.cat(others).mean()
    return mean(preference) + tethers + get("lambda_mse_target", 0.05) * torch.cat(targets).mean()
