# Several answers to each prompt, in an order.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/ranked.jsonl
objective:
  name: plackett_luce
  beta: 0.1
train:
  batch_size: 4
  epochs: 2
optim:
  lr: 1.0e-5
