"""Run the commands and code of docs/guides as they are written, with a tiny model in place of each real one.

    python scripts/run_guides.py [GUIDE.md ...]

A guide's fenced blocks are taken in order, in an empty folder that holds a copy of `examples/`:

- A block after a sentence that ends in "Save this as `NAME`:" is written to that file.
- A block whose first line is "# Not run by the tests: REASON" is left out.
- Any other `sh` or `python` block is run, and must succeed. Blocks in other languages are output or examples.

Everything runs in this process, so that torch is imported once. An `sh` block may therefore hold only `preftune`
commands and `python FILE` commands, with no pipes, variables or other work for a shell.
"""

from __future__ import annotations

import contextlib
import json
import re
import runpy
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).resolve().parents[1]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
# A folder with a Hub model's name takes that model's place, so the commands need no change.
REAL_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
NOT_RUN = "# Not run by the tests: "
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Block:
    """A fenced block of a guide."""

    language: str
    text: str
    line: int
    file_name: str | None  # the name under which the guide says to save it

    @property
    def is_run(self) -> bool:
        """Whether it is a command or code that this script runs."""
        return self.language in ("sh", "python") and self.file_name is None and not self.text.startswith(NOT_RUN)


def blocks(guide: Path) -> Iterator[Block]:
    """Yield a guide's fenced blocks, in order."""
    page = guide.read_text(encoding="utf-8")
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        before = page[: found.start()]
        saved = re.search(r"Save\s+this\s+as\s+`([^`]+)`:\s*\Z", before)
        yield Block(found[1], found[2], before.count("\n") + 1, saved[1] if saved else None)


def commands(block: Block) -> list[list[str]]:
    """Return the words of each command in an `sh` block."""
    lines = block.text.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def save_tiny_model(folder: Path) -> Path:
    """Write a tiny chat model with ChatML's markers, and return its folder.

    It is trained for a moment to give short answers. A random model would write up to every limit, which is slow.
    """
    data = ROOT / "examples" / "data"
    texts = [*data.glob("*.jsonl"), *(ROOT / "src").rglob("rehearsal_prompts.jsonl")]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    markers, alphabet = ["<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    bpe = trainers.BpeTrainer(vocab_size=768, special_tokens=markers, initial_alphabet=alphabet, show_progress=False)
    core.train(sorted(map(str, texts)), bpe)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHATML
    )

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape, **special))
    rows = [json.loads(line) for line in (data / "prompts.jsonl").read_text(encoding="utf-8").splitlines()[:16]]
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": f"It is {row['answer']}."}]
        for row in rows
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for _ in range(60):
        model(batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def run_command(words: list[str]) -> None:
    """Run `preftune ...` or `python FILE ...` in this process, and raise an error if it fails."""
    status: object = None
    try:
        if words[0] == "preftune":
            with mock.patch.object(sys, "argv", words):
                runpy.run_module("preftune", run_name="__main__")
        elif words[0] == "python":
            script_folder = str(Path(words[1]).resolve().parent)
            with mock.patch.object(sys, "argv", words[1:]), mock.patch.object(sys, "path", [script_folder, *sys.path]):
                runpy.run_path(words[1], run_name="__main__")
        else:
            raise RuntimeError(f"Cannot run `{words[0]}`. Begin its block with '{NOT_RUN}' and the reason.")
    except SystemExit as ending:
        status = ending.code
    if status:
        raise RuntimeError(f"`{shlex.join(words)}` exited with {status}.")


@contextlib.contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Make `folder` the current one, and afterwards forget the modules that were imported from it."""
    known = set(sys.modules)
    try:
        with contextlib.chdir(folder), mock.patch.object(sys, "path", list(sys.path)):
            yield
    finally:
        for name in set(sys.modules) - known:
            origin = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if name == "examples" or Path(origin).is_relative_to(folder):
                del sys.modules[name]


def run_guide(guide: Path, folder: Path, tiny_model: Path) -> int:
    """Follow a guide in an empty folder, and return the number of blocks that were run."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in REAL_MODELS:
        shutil.copytree(tiny_model, folder / name)
    count, variables = 0, {"__name__": "__main__"}
    with working_in(folder):
        for block in blocks(guide):
            if block.file_name is not None:
                Path(block.file_name).write_text(block.text, encoding="utf-8")
            if not block.is_run:
                continue
            try:
                if block.language == "python":
                    exec(compile(block.text, f"{guide.name}:{block.line}", "exec"), variables)
                else:
                    for words in commands(block):
                        run_command(words)
            except Exception as error:
                error.add_note(f"In the block at line {block.line} of {guide}.")
                raise
            count += 1
    return count


def main() -> None:
    """Run the guides that are named, or else all of them."""
    with tempfile.TemporaryDirectory() as name, mock.patch.dict("os.environ", PREFTUNE_CACHE=f"{name}/cache"):
        scratch = Path(name).resolve()
        tiny_model = save_tiny_model(scratch / "tiny")
        for guide in [Path(argument).resolve() for argument in sys.argv[1:]] or GUIDES:
            print(f"{guide.name}: ran {run_guide(guide, scratch / guide.stem, tiny_model)} blocks")


if __name__ == "__main__":
    main()
