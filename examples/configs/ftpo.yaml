# One token to avoid after each context, and those to use instead.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/final-token.jsonl
objective:
  name: ftpo
train:
  batch_size: 4
  epochs: 2
optim:
  lr: 1.0e-5
