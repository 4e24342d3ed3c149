# Pairs without a reference. cpo and orpo take the same data.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/pairs.jsonl
objective:
  name: simpo
  beta: 2.0
  gamma: 0.5
train:
  batch_size: 8
  epochs: 1
optim:
  lr: 1.0e-5
