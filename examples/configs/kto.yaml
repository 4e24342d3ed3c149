# Single answers, each labelled desirable or not.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/labelled.jsonl
objective:
  name: kto
  beta: 0.1
  desirable_weight: 1.5  # the file has 8 desirable rows and 12 undesirable
train:
  batch_size: 4
  epochs: 2
optim:
  lr: 1.0e-5
