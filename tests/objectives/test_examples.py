"""Every example config suits its data, and takes a step on a tiny stand-in for its model."""

import re
from pathlib import Path

import pytest
import tiny
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import preftune
from preftune.config import load_config
from preftune.data import prepare
from preftune.objectives import build_objective

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A model with a token for each word of the example data."""
    text = " ".join(path.read_text() for path in (ROOT / "examples" / "data").glob("*.jsonl"))
    vocabulary = list(dict.fromkeys([*tiny.VOCABULARY, *re.findall(r"\w+|[^\w\s]+", text)]))
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.add_special_tokens(tiny.VOCABULARY[-6:])
    folder = tiny.saved_model(tmp_path_factory.mktemp("model"), vocab_size=len(vocabulary))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=tiny.TEMPLATE,
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("path", sorted((ROOT / "examples" / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_config_suits_its_data_and_trains(path, stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    preftune.train(path, model=stand_in, out=tmp_path / "run", train={"max_steps": 1})
    (line,) = tiny.read_metrics(tmp_path / "run")
    assert line["grad_norm"] > 0
    config = load_config(path)
    assert config.model.path == "HuggingFaceTB/SmolLM2-135M-Instruct"
    profile = prepare(config.data, transformers.AutoTokenizer.from_pretrained(stand_in), context=None).profile
    objective = build_objective(config.objective)
    assert objective.check(profile, batch_size=config.train.batch_size, reference_from_data=False) == []
