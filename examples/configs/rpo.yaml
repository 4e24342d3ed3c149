# Answers with rewards: the margin learns how much better each one is.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/data/ranked.jsonl
objective:
  name: rpo_bwd_kl
  beta: 0.1
  reward_scale: 0.5  # the file's widest gap, 4, asks for a margin of 2
train:
  batch_size: 4
  epochs: 2
optim:
  lr: 1.0e-5
