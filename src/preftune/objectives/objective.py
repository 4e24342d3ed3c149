"""The objective that the loop runs: one entry, or a weighted sum of several on one forward pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from preftune.core.errors import InputError
from preftune.core.tensors import Tensor, torch
from preftune.core.types import DataProfile, Example, Needs, Scores, Totals
from preftune.objectives.answers import answer_lengths, slice_scores
from preftune.objectives.distill import Distill
from preftune.objectives.metrics import finished
from preftune.objectives.policy_gradient import PolicyGradient
from preftune.objectives.term import BUILTINS, PackLoss, Probe, Term, rows_with


@dataclass(frozen=True)
class Entry:
    """One term of an objective, with its name and its weight in the sum."""

    name: str  # a built-in's name, or an import path
    term: Term
    weight: float = 1.0


class Objective:
    """A weighted sum of terms that turns scores into a loss. It knows nothing of models, packs or processes."""

    needs: Needs = Needs()
    default_shuffle: Literal["prompts", "examples"] = "prompts"
    splits_pairs = False  # whether a pair should arrive as two labelled examples

    def __init__(self, entries: Sequence[Entry], *, listed: bool) -> None:
        """Combine the entries. `listed` says that the config was a list, so each entry's loss is reported by name."""
        self._entries = entries
        self._listed = listed
        terms = [entry.term for entry in entries]
        needs = [vars(term.needs()) for term in terms]
        asked: dict[str, Any] = {key: any(one[key] for one in needs) for key in needs[0].keys() - {"filters"}}
        self.distill = next((term for term in terms if isinstance(term, Distill)), None)
        asked["divergence"] = self.distill.needs().divergence if self.distill else None
        self.needs = Needs(**asked)
        self.policy_gradient = next((term for term in terms if isinstance(term, PolicyGradient)), None)
        mixes = any(term.default_shuffle == "examples" for term in terms)
        self.default_shuffle = "examples" if mixes else "prompts"
        all_take_labels = all("labelled" in term.accepts for term in terms)
        self.splits_pairs = all_take_labels and any(term.splits_pairs for term in terms)
        self._probes = list(dict.fromkeys(probe for term in terms if (probe := term.probe())))

    @property
    def compares_answers(self) -> bool:
        """Return whether it learns from how a prompt's answers rank, as DPO does, and not from each answer alone."""
        return not all(isinstance(entry.term, PolicyGradient | Distill) for entry in self._entries)

    def spec(self) -> dict[str, Any] | list[dict[str, Any]]:
        """Return the `objective` config that builds this objective again, with every default filled in."""
        specs = [
            {"name": entry.name}
            | ({"weight": entry.weight} if self._listed else {})
            | entry.term.model_dump(mode="json", exclude=set(entry.term.idle()))
            for entry in self._entries
        ]
        return specs if self._listed else specs[0]

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every term, for a checkpoint."""
        return {str(number): entry.term.state_dict() for number, entry in enumerate(self._entries)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        for number, entry in enumerate(self._entries):
            entry.term.load_state_dict(state[str(number)])

    def check(self, profile: DataProfile, *, batch_size: int, reference_from_data: bool) -> list[str]:
        """Raise `InputError` if the data or the settings do not suit the objective, and otherwise return any
        warnings.
        """
        for entry in self._entries:
            if objection := entry.term.objection(profile):
                raise InputError(f"The objective {entry.name} {objection}. {_what_would_work(profile)}")
        for entry in self._entries:
            objection = entry.term.settings_objection(batch_size=batch_size, reference_from_data=reference_from_data)
            if objection:
                raise InputError(f"The objective {entry.name} {objection}.")
        if reference_from_data and not self.needs.reference:
            names = " + ".join(entry.name for entry in self._entries)
            raise InputError(f"The objective {names} uses no reference. Remove reference.mode=data.")
        if reference_from_data and profile.counts.get("no_ref_logp"):
            raise InputError(
                "reference.mode=data needs a ref_logp for every answer, and some lack one "
                f"({rows_with(profile, 'no_ref_logp')}). Write them with `preftune score`, or use "
                "reference.mode=auto."
            )
        found = [f"{entry.name} {text}" for entry in self._entries for text in entry.term.warnings(profile)]
        return list(dict.fromkeys(found))

    def probes(self, batch: Sequence[Example], max_tokens: int | None) -> list[Example]:
        """Return the examples to score without gradient before the batch. They depend only on the arguments."""
        return [example for probe in self._probes for example in probe(batch, max_tokens)]

    def indices_with_gradient(self, batch: Sequence[Example]) -> list[int]:
        """Return the indices of the examples that have a gradient.

        The rest need no forward pass, but still count in the loss's denominator.
        """
        term = None if self.distill else self.policy_gradient
        return [index for index, example in enumerate(batch) if term is None or term.has_gradient(example)]

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes one pack's share of the batch's loss, and records its metrics.

        The global batch's counts and statistics are fixed here. `probed` holds the scores of `probes`, in order.
        """
        by_probe = self._split_probed(batch, probed)
        parts = [entry.term.begin(batch, by_probe.get(entry.term.probe())) for entry in self._entries]
        loss_names, computed = self._loss_names(), len(self.indices_with_gradient(batch))

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            # Losses are logged weighted by their batch's size, so that a mean over several batches is right.
            size = len(scores.examples)
            losses = []
            for number, (entry, part) in enumerate(zip(self._entries, parts, strict=True)):
                own = Totals()
                loss = part(scores, own)
                for name, (total, count) in own.entries.items():
                    totals.add(f"{number}:{name}", total, count)
                if self._listed:
                    totals.add(loss_names[number], loss.detach() * computed, size)
                losses.append(entry.weight * loss)
            whole = torch.stack(losses).sum()
            totals.add("loss", whole.detach() * computed, size)
            totals.add("tokens", int(answer_lengths(scores.examples).sum()), size)
            return whole

        return pack_loss

    def report(self, totals: Totals) -> dict[str, float]:
        """Return the metrics to log. Where several entries have a metric of one name, the first entry's is used."""
        shared, own = Totals(), [Totals() for _ in self._entries]
        for key, (total, count) in totals.entries.items():
            number, _, name = key.partition(":")
            if number.isdigit():
                own[int(number)].add(name, total, count)
            else:
                shared.add(key, total, count)
        metrics = shared.means()
        if "tokens" in metrics:
            metrics["tokens"] = round(float(shared.entries["tokens"][0]))
        for entry_totals in own:
            for name, value in sorted(finished(entry_totals).items()):
                metrics.setdefault(name, value)
        return metrics

    def _split_probed(self, batch: Sequence[Example], probed: Scores | None) -> dict[Probe | None, Scores]:
        by_probe: dict[Probe | None, Scores] = {}
        start = 0
        for probe in self._probes:
            if count := len(probe(batch, None)):
                assert probed is not None, "the objective's probes were not scored"
                by_probe[probe] = slice_scores(probed, start, start + count)
                start += count
        return by_probe

    def _loss_names(self) -> list[str]:
        seen: Counter[str] = Counter()
        names = []
        for entry in self._entries:
            name = entry.name.rpartition(":")[2].rpartition(".")[2]
            seen[name] += 1
            names.append(f"loss/{name}" if seen[name] == 1 else f"loss/{name}_{seen[name]}")
        return names


def _what_would_work(profile: DataProfile) -> str:
    suited = [name for name, term in BUILTINS.items() if term().objection(profile) is None and term is not Distill]
    if not suited:
        return "No objective takes this mix of rows: keep one kind."
    first = ["dpo", "kto", "plackett_luce", "ftpo"]
    suited.sort(key=lambda name: (name not in first, name))
    return f"These take the data as it is: {', '.join(suited)}."
