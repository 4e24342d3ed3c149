"""Teach a small chat model to answer like a pirate, and show it on prompts that it never trained on."""

from itertools import count
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import preftune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSEEN_PROMPTS = ["What is the capital of Japan?", "What do pandas eat?", "How can I learn to swim?"]


def answers(path: str | Path) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    chats = [[{"role": "user", "content": prompt}] for prompt in UNSEEN_PROMPTS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    folders = (Path(f"runs/quickstart-{number}") for number in count(1))
    run = preftune.train(
        model=MODEL,
        data=Path(__file__).parent / "data" / "pirate.jsonl",
        out=next(folder for folder in folders if not folder.exists()),
        # DPO only widens a margin. The SFT term also makes the chosen style the likeliest one.
        objective={"name": "dpo", "sft_weight": 1.0},
        train={"batch_size": 4, "rehearse": True},  # rehearsal keeps most of what the model could do
        mix={"rehearse": {"batch_size": 4}},
        optim={"lr": 2.5e-5},  # far above the default: there are only 25 steps
        eval={"holdout": 0.2},
        checkpoint={"keep_last": 0},
    )
    for prompt, before, after in zip(UNSEEN_PROMPTS, answers(MODEL), answers(run.model_path), strict=True):
        print(f"\n{prompt}\n  before: {before!r}\n  after:  {after!r}")
    print(f"\nThe tuned model is in {run.model_path}")


if __name__ == "__main__":
    main()
