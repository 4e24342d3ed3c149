"""`preftune.Trainer`: a model that samples, scores, takes gradients, steps and saves."""

from __future__ import annotations

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial, wraps
from numbers import Real
from pathlib import Path
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError
from preftune.core.paths import cache_root
from preftune.core.types import Needs, Totals
from preftune.models.device import choose_device
from preftune.models.lora import adapter_dropout
from preftune.models.residuals import residual_of
from preftune.objectives import Objective, build_objective
from preftune.objectives.traits import Traits
from preftune.parallel.build import build_engine
from preftune.parallel.job import process_group
from preftune.sampling.rollout import Rollout, rollouts_of
from preftune.sampling.sampler import Request, Sampler, Weights
from preftune.sampling.server import ServerSampler
from preftune.scoring.engine import Engine, Work
from preftune.scoring.memory import is_out_of_memory, within_memory
from preftune.scoring.output import ScorerOutput, by_answer
from preftune.scoring.pack import Pack
from preftune.scoring.reference import Reference
from preftune.setup.keywords import parse_arguments
from preftune.setup.sampling import check_can_sample, continues, find_sampler, with_token_budget
from preftune.trainer.criteria import Criteria
from preftune.trainer.frozen import FrozenModels
from preftune.trainer.inputs import Reader, check_sections, examples_of, sample_settings
from preftune.trainer.own_loss import OwnLoss, own_loss
from preftune.trainer.saving import Saver
from preftune.trainer.spec import TrainerSpec, read_trainer_spec
from preftune.training.checkpoints import Checkpoint
from preftune.training.criterion import BatchLoss, Criterion
from preftune.training.optimizer import LossScale, Optimizer

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")


def _while_open(method: Callable[Concatenate[Trainer, P], T]) -> Callable[Concatenate[Trainer, P], T]:
    @wraps(method)
    def checked(self: Trainer, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        if self._is_closed:
            raise InputError(f"{method.__name__}: this Trainer is closed. Call it inside the `with` block.")
        return method(self, *arguments, **keywords)

    return checked


class Trainer:
    """A model for a training loop of your own. Use it in a `with` block, or call `close`.

    It takes the sections `model`, `lora`, `optim`, `parallel`, `reference`, `teacher`, `sample` and `data` as
    `preftune.train` does, and `train.pack_tokens` and `train.seed`. A loaded model is tuned in place, unless it is
    split over processes. Under torchrun, every process makes the same calls with the same arguments, and gets the same
    results.
    """

    def __init__(self, *, model: Any = None, tokenizer: Any = None, **sections: Any) -> None:
        config, objects = parse_arguments(None, model, sections.pop("data", None), tokenizer, sections)
        check_sections(config, objects)
        with ExitStack() as cleanup:
            cleanup.enter_context(process_group(choose_device(config.model.device)))
            spec = read_trainer_spec(config, objects)
            self._open(spec, _load_engine(spec, cleanup), cleanup)
            # An objective may first ask for the start after the weights have changed. An adapter's copy is small.
            is_live = config.reference.mode == "live" and not (spec.reference or self.frozen.moving)
            if spec.policy.adapted or is_live:
                self.frozen.start()
            self._cleanup = cleanup.pop_all()

    @classmethod
    def from_spec(
        cls, spec: TrainerSpec, engine: Engine | None = None, on_loaded: Callable[[Engine], None] = lambda _: None
    ) -> Self:
        """Build a Trainer from a resolved config, as the commands do. This is no part of the public interface.

        `engine` already holds the starting weights, and outlives the Trainer. `on_loaded` is called before the
        optimiser takes its memory.
        """
        self = cls.__new__(cls)
        with ExitStack() as cleanup:
            engine = engine or _load_engine(spec, cleanup)
            on_loaded(engine)
            self._open(spec, engine, cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def _open(self, spec: TrainerSpec, engine: Engine, cleanup: ExitStack) -> None:
        self.spec, self.engine = spec, engine
        self._built_later = cleanup.enter_context(ExitStack())
        if spec.sampler is not None:
            cleanup.callback(spec.sampler.close)
        self.optimizer, self.loss_scale = Optimizer(engine, spec.config.optim), LossScale(engine.spec.precision.compute)
        self.loss_scale_retries = 0
        self.frozen = FrozenModels(spec, engine, self._built_later)
        self._reader = Reader(spec.config, spec.policy.source, spec.tokenizer)
        self._criteria = Criteria(spec, self._reader)
        self._is_closed = self._has_gradient = False
        self._lr = spec.config.optim.lr
        self._first_objective: Any = None  # which the default learning rate follows
        self._answered: Counter[int] = Counter()  # by the prompt's key
        self._version = 0  # rises whenever the weights change, so that a server is given the new ones

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_closed = True
        self._cleanup.__exit__(kind, error, traceback)

    def close(self) -> None:
        """Release the model, stop any server, and leave the other processes. Nothing is saved."""
        self.__exit__(None, None, None)

    @property
    def tokenizer(self) -> Any:
        """Return the model's tokenizer."""
        return self.spec.tokenizer

    @property
    def step(self) -> int:
        """Return the number of updates so far, including those of a loaded state."""
        return self.optimizer.updates

    @_while_open
    def sample(self, prompts: Iterable[Any], **settings: Any) -> list[list[Rollout]]:
        """Answer each prompt with the weights as they are, and return a list of rollouts for each.

        A prompt is text, a list of messages, or a row of a prompts file. `settings` are keys of the `sample` section:
        `count`, `max_tokens`, `temperature`, `top_p`, `min_p`, `stop` and `seed`. A prompt gets new random numbers
        each time that it is sampled.
        """
        config = self.spec.config.with_values(sample=sample_settings(self.spec.config, settings))
        read = self._reader.prompts(prompts)
        own = with_token_budget(config, self.spec.policy.source, self.tokenizer, read)
        sampler, requests = replace(self.sampler, settings=own, continues=continues(read.corpus)), []
        for prompt in read:
            first = self._answered[prompt.key]
            self._answered[prompt.key] += own.count
            requests.append(Request(prompt, range(first, first + own.count)))
        answers = sampler.answers(self.weights(self._version), requests, title="")
        return [rollouts_of(request.prompt, samples) for request, samples in zip(requests, answers, strict=True)]

    @_while_open
    def forward_backward(
        self, batch: Iterable[Any], *, objective: Any = None, loss: OwnLoss | None = None, weight: float = 1.0
    ) -> dict[str, float]:
        """Add the gradient of `weight` times the batch's loss, and return the metrics, which leave `weight` out.

        With `objective`, as `preftune.train` takes it, the batch holds rows in any layout, or rollouts. With `loss`,
        it holds rollouts: the function gets one and the log-probabilities of its tokens, and returns a scalar tensor.
        The scalars are summed, so divide by the batch's size in the function.
        """
        if (objective is None) == (loss is None):
            raise InputError("forward_backward: pass either objective=, such as 'dpo', or loss= with a function.")
        if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
            raise InputError(f"forward_backward: weight must be a finite number, got {weight!r}.")
        if not torch.is_grad_enabled():
            raise InputError("forward_backward: gradients are turned off. Call it outside torch.no_grad().")
        if loss is not None:
            prepared = own_loss(self._reader.rollouts(batch, "forward_backward with loss="), loss)
        else:
            prepared = self._criteria.loss(objective, self._reader.listed(batch, "forward_backward"), self.criterion)
        metrics = self._backward_or_discard(prepared, float(weight))
        self._first_objective = self._first_objective or build_objective(objective or "grpo").spec()
        return metrics

    @_while_open
    def logprobs(self, rollouts: Iterable[Rollout]) -> list[Tensor]:
        """Return the log-probability of each token of each rollout, on the CPU and without a gradient.

        They are the model's own, whatever temperature the rollouts were sampled at.
        """
        listed = self._reader.rollouts(rollouts, "logprobs")
        batch, owners = examples_of(listed)
        outputs = within_memory(self.engine, batch, partial(self.engine.score, batch, Needs()))
        parts = (torch.from_numpy(part) for own in by_answer(batch, outputs) for part in own)
        by_rollout = dict(zip((rollout for own in owners for rollout in own), parts, strict=True))
        return [by_rollout[rollout] for rollout in listed]

    @_while_open
    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Clip the gradient, update the weights and clear the gradient. Return `grad_norm`, `lr` and `skipped`.

        `lr` is for this step alone. If the gradient is NaN or infinite, the weights stay, and `skipped` is 1.
        """
        if lr is not None and (isinstance(lr, bool) or not isinstance(lr, Real) or not 0 <= lr < math.inf):
            raise InputError(f"optim_step: lr must be a number from 0 up, got {lr!r}.")
        if not self._has_gradient:
            raise InputError("optim_step: there is no gradient to step with. Call forward_backward first.")
        lr, norm = self._default_lr() if lr is None else float(lr), self.gradient_norm()
        if math.isfinite(norm):
            self.update(lr, norm)
            self.frozen.after_step(self.step)
        elif self.loss_scale.shrink():
            log.warning("A step is skipped, since its gradient overflowed in fp16. The loss scale is lowered.")
        else:
            log.warning("A step is skipped, since its gradient is NaN or infinite. The weights have not changed.")
        self.zero_grad()
        return {"grad_norm": norm, "lr": lr, "skipped": int(not math.isfinite(norm))}

    @_while_open
    def zero_grad(self) -> None:
        """Discard the gradient that has been added since the last step."""
        self.engine.scorer.zero_grad()
        self._has_gradient = False

    @_while_open
    def save(self, folder: PathLike) -> Path:
        """Write the model or its adapter, with its tokenizer, as a run's `model/` holds them. Return the folder.

        It replaces a folder that an earlier `save` wrote, and no other.
        """
        return self._saver.save_model(Path(folder).expanduser())

    @_while_open
    def save_state(self, folder: PathLike) -> Path:
        """Write the exact weights, the optimiser and the sampler's position, for `load_state`. Return the folder.

        An earlier state in the folder is deleted once the new one is whole.
        """
        if self._has_gradient:
            raise InputError("save_state: a gradient is waiting, and it would not be saved. Call optim_step first.")
        own = {"answered": list(self._answered.items()), "first_objective": self._first_objective}
        return self._saver.save_state(Path(folder).expanduser(), own)

    @_while_open
    def load_state(self, folder: PathLike) -> None:
        """Load what `save_state` wrote. This Trainer must have the same `model`, `lora` and `optim.name`."""
        own = self._saver.load_state(Path(folder).expanduser())
        self._answered, self._first_objective = Counter(dict(own["answered"])), own["first_objective"]
        self.zero_grad()

    # The methods above are built from those below, and so is a run's loop. They are no part of the public interface.

    @cached_property
    def sampler(self) -> Sampler:
        """Return the sampler, which runs in this process or through a server. It is closed with the Trainer."""
        if self.spec.sampler is not None:
            return self.spec.sampler
        config, source = self.spec.config, self.spec.policy.source
        check_can_sample(config, world.size())
        self.frozen.load_configured()  # vLLM sizes its cache once, from the memory that is left
        log_file = cache_root() / "logs" / f"vllm-{os.getpid()}.log"  # which must outlast an error that names it
        sampler = find_sampler(config, source, self.tokenizer, None, served=self._scratch / "served", log_file=log_file)
        if isinstance(sampler, ServerSampler) and not sampler.protocol.gives_ids:
            raise InputError(f"{sampler.protocol.client.name} gives no token ids to train on. Use vLLM or SGLang.")
        self._built_later.callback(sampler.close)
        return sampler

    def weights(self, version: int) -> Weights:
        """Return the current weights for a sampler. `version` must differ whenever they do, as a run's step does."""
        return Weights.of(self.engine, (self.spec.fingerprint, version))

    def criterion(self, objective: Objective, reference: Reference | None = None) -> Criterion:
        """Give an objective the reference and the teacher that it needs. `reference` replaces the live one."""
        if objective.needs.reference:
            reference = reference or self.frozen.reference(objective.needs)
        return Criterion(self.engine, objective, reference, self.frozen.teacher if objective.distill else None)

    def backward(self, loss: BatchLoss, weight: float = 1.0, meanwhile: Work = lambda: None) -> dict[str, float]:
        """Add the gradient of `weight` times the loss to the weights, and return the loss's metrics.

        `meanwhile` is called while the device works. If memory runs out, a part of the gradient is left behind.
        """
        if not loss.indices:  # as where all rewards tie
            meanwhile()
            self.engine.tokens_computed = 0
            return {"loss": 0.0, "tokens": 0}
        scaled = partial(self._scaled_loss, loss, weight * self.loss_scale.value)
        with adapter_dropout(self.engine.scorer.model):
            return loss.report(self.engine.backward(loss.computed, loss.needs, scaled, meanwhile))

    def _scaled_loss(self, loss: BatchLoss, factor: float, pack: Pack, policy: ScorerOutput, totals: Totals) -> Tensor:
        return loss.of_pack(pack, policy, totals) * factor

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient, over all processes and without the loss scale."""
        return self.engine.gradient_norm() / self.loss_scale.value

    def update(self, lr: float, norm: float) -> None:
        """Clip the gradient, whose finite `norm` this is, update the weights, and clear the gradient."""
        assert math.isfinite(norm)
        self._weights_change()
        self.optimizer.update(lr, norm, self.loss_scale.value)
        self.loss_scale.after_update(self.step)
        self.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """Return all that a checkpoint saves, or overwrites in place, with the weights of a moving reference."""
        trainable, moving = self.engine.trainable().items(), self.frozen.moving
        parts = {
            "weights": self.engine.weights(),
            "residuals": {name: found for name, weight in trainable if (found := residual_of(weight)) is not None},
            "optimizer": self.optimizer.tensors(),
            "reference": {} if moving is None else moving.weights(),
        }
        return {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON values that a checkpoint saves beside `tensors`, under the key `learner`."""
        return {
            "updates": self.step,
            "loss_scale": self.loss_scale.value,
            "loss_scale_retries": self.loss_scale_retries,
        }

    def restore(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Load a checkpoint's tensors and the optimiser's counters, and return all of its JSON values."""
        self._weights_change()
        saved = checkpoint.load(self.tensors())
        own = saved["learner"]
        self.optimizer.restore(own["updates"])
        self.loss_scale.value, self.loss_scale_retries = own["loss_scale"], own["loss_scale_retries"]
        return saved

    def _weights_change(self) -> None:
        self.frozen.engine_holds_start = False
        self._version += 1

    def _backward_or_discard(self, loss: BatchLoss, weight: float) -> dict[str, float]:
        """Add a gradient. One that fails halfway leaves a part behind, so then all of it is discarded."""

        def from_nothing() -> dict[str, float]:
            self.zero_grad()
            return self.backward(loss, weight)

        had_gradient = self._has_gradient
        try:
            if had_gradient:
                metrics = self.backward(loss, weight)
            else:
                metrics = within_memory(self.engine, loss.computed, from_nothing)
        except BaseException as error:
            self.zero_grad()
            lost = "The gradient of the earlier calls since the last step is discarded too."
            if had_gradient and is_out_of_memory(error):
                fix = f"Pass train={{'pack_tokens': {max(self.engine.budget.tokens // 2, 1)}}} to the Trainer."
                raise RunError(f"Out of memory in forward_backward. {lost} {fix}") from error
            if had_gradient:
                log.warning(f"forward_backward failed. {lost}")
            raise
        self._has_gradient = True
        return metrics

    def _default_lr(self) -> float:
        if self._lr is None:
            if not (width := getattr(self.spec.policy.source.config.get_text_config(), "hidden_size", 0)):
                raise InputError("optim_step: this model has no default learning rate. Pass lr=.")
            self._lr = Traits.of(self._first_objective).default_lr(width, lora=self.spec.policy.adapted)
            log.info(f"The learning rate is {self._lr:g}, the default for the first loss (optim.lr).")
        return self._lr

    @property
    def _saver(self) -> Saver:
        return Saver(self, self._criteria, self._scratch)

    @cached_property
    def _scratch(self) -> Path:
        return Path(world.on_main(lambda: self._built_later.enter_context(tempfile.TemporaryDirectory())))


def _load_engine(spec: TrainerSpec, cleanup: ExitStack) -> Engine:
    engine = build_engine(spec.policy, spec.config.parallel)
    cleanup.callback(engine.release)
    return engine
