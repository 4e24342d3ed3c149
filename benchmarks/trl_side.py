"""TRL's side of one speed workload: NAME ROWS OUT MICRO_BATCH MODEL [precompute]."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset, Image, List
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference
from workloads import STEPS, WORKLOADS, Rows, Workload


class WithoutEnd(DataCollatorForPreference):
    """TRL ends each text answer with EOS, which a final token does not have."""

    def torch_call(self, examples: Rows) -> Any:
        sides = "chosen_ids", "rejected_ids"
        return super().torch_call([row | {side: row[side][:-1] for side in sides} for row in examples])


class WithoutToolResults(DataCollatorForUnpairedPreference):
    def torch_call(self, examples: Rows) -> Any:
        batch = super().torch_call(examples)
        for mask, row in zip(batch["completion_mask"], examples, strict=True):
            mask[len(row["prompt_ids"]) :][: len(row["scored"])] = torch.tensor(row["scored"])
        return batch


class TrainerOfTokens(trl.KTOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


class StepTimes(TrainerCallback):
    """Records the seconds of each optimiser step, with all of its micro-batches."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def build_trainer(
    workload: Workload, rows: Rows, load: Callable[[], Any], tokenizer: Any, micro_batch: int, **settings: Any
) -> Any:
    rewards = workload.objective == "reward_model"
    method = "Reward" if rewards else "KTO" if workload.logs else workload.objective.upper()
    if workload.logs:
        settings |= {"loss_type": workload.objective, "remove_unused_columns": False}
    config = getattr(trl, f"{method}Config")(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.batch // micro_batch,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        max_grad_norm=1.0,
        max_length=None,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        seed=0,
        **({} if rewards else {"beta": 0.1}),
        **settings,
    )
    if workload.lora_rank:
        from peft import LoraConfig

        rank = workload.lora_rank
        tuning = {"peft_config": LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")}
    elif rewards:
        tuning = {}
    else:
        tuning = {} if config.precompute_ref_log_probs else {"ref_model": load().bfloat16() if config.bf16 else load()}
    if workload.final_token:
        tuning["data_collator"] = WithoutEnd(pad_token_id=tokenizer.pad_token_id)
    if workload.logs:
        tuning["data_collator"] = WithoutToolResults(pad_token_id=tokenizer.pad_token_id)
    model, dataset = load(), Dataset.from_list(rows)
    if workload.images:
        dataset = dataset.cast_column("images", List(Image()))
    if workload.objective == "kto":  # it shuffles the rows once; this order comes out of that as the file's
        order = Dataset.from_dict({"place": range(len(rows))}).shuffle(seed=config.seed)["place"]
        dataset = dataset.select(np.argsort(list(order)))
    torch.manual_seed(0)  # the adapter then starts from preftune's numbers
    return (TrainerOfTokens if workload.logs else getattr(trl, f"{method}Trainer"))(
        model=model, args=config, train_dataset=dataset, processing_class=tokenizer, **tuning
    )


def logged_steps(trainer: Any) -> list[dict[str, Any]]:
    return [line for line in trainer.state.log_history if "loss" in line]


def main(name: str, rows: str, out: str, micro_batch: str, model: str, precompute: str = "") -> None:
    workload = WORKLOADS[name]
    rewards = workload.objective == "reward_model"

    def load() -> Any:
        if not workload.images:
            auto = AutoModelForSequenceClassification if rewards else AutoModelForCausalLM
            return auto.from_pretrained(model, dtype="float32")
        loaded = AutoModelForImageTextToText.from_pretrained(model, dtype="float32")
        for frozen in (loaded.model.vision_model, loaded.model.connector):
            frozen.requires_grad_(False)
        return loaded

    trainer = build_trainer(
        workload,
        [json.loads(line) for line in Path(rows).read_text().splitlines()],
        load,
        (AutoProcessor if workload.images else AutoTokenizer).from_pretrained(model),
        int(micro_batch),
        output_dir=out,
        max_steps=STEPS,
        use_cpu=True,
        bf16=False,
        **({} if rewards else {"precompute_ref_log_probs": bool(precompute)}),
    )
    trainer.add_callback(times := StepTimes())
    trainer.train()
    trainer.save_model(out)
    lines = [line | {"step_time": took} for line, took in zip(logged_steps(trainer), times.seconds, strict=True)]
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
