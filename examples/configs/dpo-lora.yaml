# DPO on a LoRA adapter, which wants a higher rate than full tuning.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/pairs.jsonl
objective:
  name: dpo
train:
  batch_size: 8
  epochs: 1
lora:
  rank: 16
optim:
  lr: 1.0e-4
