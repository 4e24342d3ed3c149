"""One rank of a `Launch`. It runs the jobs in turn and leaves each one's result in the folder."""

import gc
import itertools
import json
import math
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import tiny
import torch
import torch.distributed as dist
from fallbacks import Fallbacks
from parallel import probe
from receiving import GlooCommunicator
from transformers import AutoModelForCausalLM

import preftune
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.tensors import to_local
from preftune.core.types import Needs
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.precision import Precision, autocast
from preftune.models.rounding import Rounding
from preftune.models.source import find_model
from preftune.parallel import export
from preftune.parallel.build import build_engine
from preftune.parallel.config import ParallelConfig
from preftune.sampling import broadcasting, local
from preftune.scoring import blocks, compile_check, head
from preftune.scoring.engine import EngineSpec
from preftune.scoring.output import concatenate
from preftune.scoring.scorer import Scorer
from preftune.trainer import Trainer
from preftune.training import stopping
from preftune.training.optimizer import LossScale


def engine(out, model, parallel, dtype="float32", loaded=False, opaque_head=False, nested=False):
    """Scores, gradients and a saved copy of an untrained model."""
    given = AutoModelForCausalLM.from_pretrained(model["path"]) if loaded else None
    source = find_model(ModelConfig(**model), given)
    spec = EngineSpec(
        source, LoraConfig(), torch.device("cpu"), Precision(getattr(torch, dtype)), pack_tokens=8 if nested else 20
    )
    head_of = mock.Mock(side_effect=NotImplementedError("it is opaque")) if opaque_head else head.Head.of
    with mock.patch.object(head.Head, "of", head_of):
        built = build_engine(spec, ParallelConfig(**parallel))
    needs = Needs(logits=True, log_sum_sq=True)
    with mock.patch.dict(head.CHUNK_LOGITS, cpu=3 * source.vocab_size):
        scores = concatenate(built.score([*itertools.chain(*probe.passes(nested))], needs))
        totals, computed = [], []
        for batch in probe.passes(nested):
            totals.append(built.backward(batch, needs, probe.pack_loss).entries["loss"])
            computed.append(built.tokens_computed)
    with mock.patch.object(export, "FILE_BYTES", 60_000):
        built.save(Path(out), Rounding())
    with autocast(spec.device, spec.precision.compute):
        frozen_logits = built.frozen_head().logits(scores.prompt_states.float())
    gradients = {name: weight.grad for name, weight in built.trainable().items()}
    return {
        "scores": scores._asdict(),
        "frozen_logits": frozen_logits,
        "loss": sum(total for total, _ in totals),
        "examples": sum(count for _, count in totals),
        "tokens_computed": computed[0],
        "norm": built.gradient_norm(),
        "gradients": {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in gradients.items()},
        "held": sum(to_local(weight).numel() for weight in built.scorer.parameters()),
        "compiled": built.blocks.compiled,
        "path": built.scorer.path,
    }


def train(**settings):
    preftune.train(**settings)
    return {}


def train_and_log(call="train", **settings):
    with mock.patch.object(log, "info") as info:
        getattr(preftune, call)(**settings)
    return {"log": "\n".join(str(one.args[0]) for one in info.call_args_list)}


def own_loop(out, **sections):
    from trainer.test_trainer import mixed_steps

    with preftune.Trainer(**sections) as trainer:
        steps = mixed_steps(trainer, 1)
        trainer.save_state(f"{out} state")
    with preftune.Trainer(**sections) as trainer:
        trainer.load_state(f"{out} state")
        steps += mixed_steps(trainer, 1)
        trainer.save(out)
    return {"steps": steps}


def train_over_gloo(**settings):
    with mock.patch.object(broadcasting, "Communicator", GlooCommunicator):
        return train(**settings)


def sample(**settings):
    preftune.sample(**settings)
    return {}


def rounds(**settings):
    return {"record": preftune.rounds(**settings)}


def rounds_stopped_and_resumed(**settings):
    """The last rank alone is told to stop: once it has sampled its share, and then within the second round's run."""
    statuses = []

    def stopping_after(function, number):
        calls = itertools.count(1)

        def stopped(*arguments):
            function(*arguments)
            if next(calls) == number and dist.get_rank():
                os.kill(os.getpid(), signal.SIGTERM)

        return stopped

    with mock.patch.object(local.LocalSampler, "sample", stopping_after(local.LocalSampler.sample, 1)):
        statuses.append(preftune.rounds(**settings)["status"])
    with mock.patch.object(LossScale, "after_update", stopping_after(LossScale.after_update, 3)):
        statuses.append(preftune.rounds(**settings, resume=True)["status"])
    return rounds(**settings, resume=True) | {"statuses": statuses}


def train_until_sigterm(at_step, **settings):
    """Only the last rank is told to stop."""
    after_update = LossScale.after_update

    def signal_self(scale, updates):
        if updates == at_step and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        after_update(scale, updates)

    with mock.patch.object(LossScale, "after_update", signal_self):
        return train(**settings)


def train_until_time_is_up(at_step, **settings):
    """Only the last rank's clock passes the limit."""
    after_update, lead = LossScale.after_update, [0.0]

    def advance_clock(scale, updates):
        if updates == at_step and dist.get_rank() == dist.get_world_size() - 1:
            lead[0] = 1e6
        after_update(scale, updates)

    clock = mock.Mock(monotonic=lambda: time.monotonic() + lead[0])
    with (
        mock.patch.object(LossScale, "after_update", advance_clock),
        mock.patch.object(stopping, "time", clock),
    ):
        return train(**settings)


def train_with_infinite_gradient(source, **settings):
    """On the one rank that gets the row named by `source`. Its loss stays finite."""
    scaled_loss = Trainer._scaled_loss

    def poisoned(self, loss, factor, pack, policy, totals):
        if any(example.source.endswith(source) for example in pack.examples):
            policy.token_logps.register_hook(lambda gradient: gradient * math.inf)
        return scaled_loss(self, loss, factor, pack, policy, totals)

    with mock.patch.object(Trainer, "_scaled_loss", poisoned):
        return train(**settings)


def train_short_of_memory(most_tokens, **settings):
    """On the last rank, a larger pack fails in backward, after part of its gradient has been added."""
    states = Scorer.states

    def limited(scorer, pack, **options):
        result = states(scorer, pack, **options)
        if dist.get_rank() == dist.get_world_size() - 1 and pack.tokens.numel() > most_tokens and result.requires_grad:
            result.register_hook(lambda gradient: torch.empty(2**60, dtype=torch.uint8))
        return result

    with mock.patch.object(Scorer, "states", limited):
        return train(**settings)


def train_with_failing_compiled_code(**settings):
    """It fails on the last rank alone, and not as a compiler's error."""

    def compile_function(forward, **_):
        return mock.Mock(side_effect=RuntimeError("a bad kernel")) if dist.get_rank() else forward

    with (
        mock.patch.object(blocks, "compile_function", compile_function),
        mock.patch.dict(compile_check.OPTIONS, cpu=[{}, {}]),
    ):
        return train(**settings)


def train_loaded_experts(**settings):
    return train(**settings | {"model": probe.with_expert_modules(), "tokenizer": tiny.tokenizer()})


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=180))
    torch.compiler.set_stance(force_backend="eager")  # tracing is what a split can break, and is quick
    fallbacks = Fallbacks()
    for name, (function, arguments) in json.loads((folder / "jobs.json").read_text()).items():
        started = time.monotonic()
        try:
            result = globals()[function](**arguments)
        except InputError as error:
            result = {"refusal": str(error)}
        except Exception:
            result = {"crash": traceback.format_exc()}
        torch.save(result | {"fallbacks": fallbacks.take()}, folder / f"{name}.{dist.get_rank()}.pt")
        print(f"{name} took {time.monotonic() - started:.1f} s", flush=True)
        if "crash" in result:
            # The ranks may be out of step, so the others' collectives must fail too.
            print(result["crash"], flush=True)
            os._exit(1)
        gc.freeze()  # each job's own full collections then pass over what earlier ones left
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
