"""TRL's side of one speed workload: NAME ROWS OUT MICRO_BATCH."""

import json
import sys
from pathlib import Path

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, STEPS, WORKLOADS


def main(name: str, rows: str, out: str, micro_batch: str) -> None:
    workload = WORKLOADS[name]
    method = workload.objective.upper()
    config = getattr(trl, f"{method}Config")(
        output_dir=out,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=workload.batch // int(micro_batch),
        max_steps=STEPS,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        max_grad_norm=1.0,
        beta=0.1,
        max_length=None,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    if workload.lora_rank:
        from peft import LoraConfig

        rank = workload.lora_rank
        tuning = {"peft_config": LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")}
    else:
        tuning = {"ref_model": AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")}
    trainer = getattr(trl, f"{method}Trainer")(
        model=AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        args=config,
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(rows).read_text().splitlines()]),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        **tuning,
    )
    trainer.train()
    trainer.save_model(out)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    Path(out, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
