# A weighted sum of objectives, on one forward pass.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/pairs.jsonl
objective:
  - name: dpo
    weight: 0.8
  - name: bco_pair
    weight: 0.2
  - name: sft
    weight: 1.0
train:
  batch_size: 8
  epochs: 1
optim:
  lr: 1.0e-5
