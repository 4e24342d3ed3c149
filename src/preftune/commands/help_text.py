"""What `--help` prints under each command's flags. A line of `\\b` keeps the paragraph after it as written."""

TRAIN = """\b
Examples:
  preftune train --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --data pairs.jsonl --out runs/a
  preftune train --model MODEL --data votes.csv --out runs/b \\
      objective.name=kto lora.rank=16 train.rehearse=true
  preftune train --model MODEL --data prompts.jsonl --out runs/c \\
      --judge my_judges:correct sample.max_tokens=256
  preftune train --model MODEL --data prompts.jsonl --out runs/d \\
      teacher.path=LARGER_MODEL
  preftune train runs/a/config.yaml --resume

\b
The most used settings (docs/config.md has all):
  objective.name=dpo     Or kto, sft and more. With --judge, it is grpo.
  objective.beta=0.1     Higher keeps the model nearer to its start.
  optim.lr=1e-6          Learning rate. The default suits the model's size.
  train.epochs=1         Passes over the data.
  train.batch_size=32    Examples in a step. It does not change memory use.
  lora.rank=16           Train a LoRA adapter. Default: train all weights.
  data.max_tokens=2048   Longest prompt plus answer. Default: model's limit.
  data.overlong=drop     Or truncate. By default a longer row is an error.
  eval.holdout=0.05      Share of prompts held out to evaluate on.
  optim.name=adamw8bit   Less memory. `preftune plan` says what fits.
"""

CHECK = """\b
Examples:
  preftune check --data pairs.jsonl
  preftune check --data votes.csv --model MODEL data.columns.prompt=Question
"""

PLAN = """\b
Examples:
  preftune plan --model MODEL --data pairs.jsonl --gpu H100 --gpus 8
  preftune plan --model MODEL --data pairs.jsonl --gpu-memory 24GB lora.rank=16
"""

EVAL = """\b
Examples:
  preftune eval runs/a
  preftune eval runs/a --data unseen.jsonl eval.samples=64
  preftune eval --model TUNED --reference BASE --data unseen.jsonl
  preftune eval runs/a --model tuned.gguf eval.temperature=0.7
  preftune eval runs/a --model URL --reference URL
  preftune eval runs/a --data prompts.txt --judge my_judges:correct
"""

SWEEP = """\b
Examples:
  preftune sweep --model MODEL --data pairs.jsonl --out runs/s \\
      --over optim.lr=1e-6,5e-6 --over objective.beta=0.05,0.2
  preftune export runs/s --out tuned    # the run that came first
"""

CONVERT = """\b
Examples:
  preftune convert trl_dpo.yaml > dpo.yaml
  preftune convert axolotl.yml --data pairs.jsonl train.batch_size=64
"""

SAMPLE = """\b
Examples:
  preftune sample --model MODEL --data prompts.txt --out answers.jsonl
  preftune sample --model MODEL --data prompts.jsonl --out scored.jsonl \\
      --judge my_judges:correct sample.count=8
  preftune sample --model MODEL --data prompts.txt --out answers.jsonl \\
      sample.server=http://localhost:8000/v1

A job that was stopped goes on when the same command is run again.
"""

ROUNDS = """\b
Examples:
  preftune rounds --model MODEL --data prompts.jsonl --out runs/r \\
      --judge my_judges:correct
  preftune rounds --model MODEL --data prompts.txt --out runs/r \\
      --judge runs/judge/model rounds.count=5 lora.rank=16

\b
Every setting of `preftune train` applies to each round. Also:
  rounds.count=3           Rounds. Each gets an equal share of the prompts.
  sample.count=4           Answers to each prompt.
  sample.max_tokens=512    A longer answer is cut off, and judged as it is.
  judge.length_penalty=0   Taken off a score for each token.
"""

ANTISLOP = """\b
Examples:
  preftune antislop --model MODEL --data prompts.txt --out runs/slop
  preftune antislop --model MODEL --data prompts.txt --out runs/slop \\
      antislop.find=0 "antislop.phrases=[delve, a testament to]"

\b
Every setting of `preftune train` applies to its training. Also:
  antislop.find=40          The most patterns to find by itself.
  antislop.phrases=FILE     Your own, one a line. Likewise antislop.regexes.
  antislop.baseline=FILE    Text as you would like it written.
  sample.max_tokens=512     The most tokens in an answer.
"""
