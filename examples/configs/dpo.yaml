# Pairs of a chosen and a rejected answer, against a reference.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/pairs.jsonl
objective:
  name: dpo
  beta: 0.1
  sft_weight: 0.2  # keeps the chosen answers from becoming less likely
train:
  batch_size: 8
  epochs: 1
optim:
  lr: 1.0e-5
