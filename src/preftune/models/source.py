"""Where a model comes from, and all that can be known of it before its weights load."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.initialization import no_init_weights
from transformers.utils import cached_file

from preftune.core.errors import InputError, first_line
from preftune.core.paths import file_digest
from preftune.models import architecture
from preftune.models.architecture import unwrapped
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.hub import find_file, why_unreachable
from preftune.models.precision import DTYPES
from preftune.models.private.transformers import model_class
from preftune.models.stored import tensor_readers

# Config entries that say how a model was stored or run, and not what it computes.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache", "dtype", "architectures")
SOURCE_DTYPE_FILE = "source_dtype.json"  # beside exact weights, whose source had 16 bits


@dataclass(frozen=True)
class ModelSource:
    """A model's location and config, and what can be learnt from its files without loading its weights."""

    settings: ModelConfig
    config: Any  # transformers' config of the base model
    base: str | None = None  # a folder or hub name; None for a loaded model
    base_revision: str | None = None
    adapter: str | None = None
    loaded: Any = None
    key: str = "model.path"  # the setting to name in errors
    stored_dtype: torch.dtype = torch.float32  # recorded up front, since a caller's model is upcast in place
    rewards: bool = False  # whether it loads as a reward model
    loaded_processor: Any = None  # that a Python caller passed
    processor: Any = None  # an ImageProcessor, if some of the data has images
    # A resumed run takes these from its record.
    own_class: bool = True  # False loads a multimodal checkpoint's decoder alone
    lora_modules: list[str] | None = None  # peft's `target_modules`, in place of those that `lora.targets` gives
    run_stop_tokens: list[int] | None = None

    @cached_property
    def result_dtype(self) -> torch.dtype:
        """Return the dtype to save a tuned model in: this model's or, for an exact fp32 copy, that of its source."""
        if self.base is None:
            return self.stored_dtype
        if file := Path(self.base).is_dir() and find_file(self.base, SOURCE_DTYPE_FILE, None):
            with explained(f"{self.key}: cannot read {file}"):
                return DTYPES[json.loads(file.read_bytes())["dtype"]]
        if isinstance(self.config.dtype, torch.dtype):
            return self.config.dtype
        with explained(f"{self.key}: cannot load the weights of {self.base}"):
            tensors = (read() for read in tensor_readers(self.weight_files[0]).values())
            return next((x.dtype for x in tensors if x.dtype in DTYPES.values() and x.ndim > 1), torch.float32)

    @property
    def context(self) -> int | None:
        """Return the model's context length in tokens, if its config gives one."""
        return architecture.context_length(self.config)

    @cached_property
    def listed_stop_tokens(self) -> list[int] | None:
        """Return the end tokens in the model's generation config, if it lists any."""
        listed = getattr(getattr(unwrapped(self.loaded), "generation_config", None), "eos_token_id", None)
        if file := self.find_file("generation_config.json"):
            with explained(f"{self.key}: cannot read {file}"):
                listed = json.loads(file.read_bytes()).get("eos_token_id")
        return [listed] if isinstance(listed, int) else listed and list(listed)

    @property
    def stop_tokens(self) -> list[int]:
        """Return the ids on which transformers ends the model's generation."""
        listed = self.listed_stop_tokens or getattr(self.config.get_text_config(), "eos_token_id", None)
        return [] if listed is None else [listed] if isinstance(listed, int) else list(listed)

    @property
    def answer_stop_tokens(self) -> list[int]:
        """Return the ids that may close an answer in the data.

        If there are none, the chat template's ending is used.

        There are none for a reward model, which is given whole chats. Nor does an end token count that only config.json
        names, since that is often the one from pretraining.
        """
        if self.run_stop_tokens is not None:
            return self.run_stop_tokens
        return [] if self.rewards else self.listed_stop_tokens or []

    def find_file(self, filename: str) -> Path | None:
        """Return the path of a file of the adapter, or else of its base, or None."""
        locations = (self.adapter, self.settings.revision), (self.base, self.base_revision)
        return next(filter(None, (find_file(name, filename, revision) for name, revision in locations if name)), None)

    @property
    def vocab_size(self) -> int:
        """Return the vocabulary size: that of the adapter's own embeddings if it has any, or else the config's."""
        return self.adapter_vocab_size or int(self.config.get_text_config().vocab_size)

    @cached_property
    def adapter_vocab_size(self) -> int | None:
        """Return the number of rows in the adapter's own embeddings, or None.

        It differs from the base's if tokens were added.
        """
        whole = [key for key in self.adapter_tensors if key.endswith(".weight") and ".lora_" not in key]
        if not whole:
            return None
        model = self.on_meta()
        table = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        return next((len(self.adapter_tensors[key]()) for key in whole if f".{table}." in key), None)

    @cached_property
    def adapter_tensors(self) -> dict[str, Callable[[], torch.Tensor]]:
        """Return a function to read each tensor of the adapter, by name."""
        with explained(f"{self.key}: cannot load the adapter {self.adapter}"):
            return {key: read for file in self.adapter_files for key, read in tensor_readers(file).items()}

    @property
    def is_reward_model(self) -> bool:
        """Return whether the model or its adapter already has a reward head."""
        if self.loaded is not None:
            return architecture.is_classifier(self.loaded)
        carries = any(key.endswith(".score.weight") for key in self.adapter_tensors)
        return carries or architecture.stores_classifier(self.config)

    @property
    def auto_class(self) -> Any:
        """Return the transformers Auto class to load the model with."""
        if self.rewards:
            return AutoModelForSequenceClassification
        return architecture.auto_class(self.config, not self.own_class or self._adapts_decoder_alone)

    @property
    def text_only(self) -> bool:
        """Return whether a multimodal checkpoint loads without its towers, because its run or adapter was made that
        way.
        """
        own = model_class(self.config, architecture.auto_class(self.config))
        return not self.rewards and model_class(self.config, self.auto_class) is not own

    @cached_property
    def _adapts_decoder_alone(self) -> bool:
        """Return whether the adapter was made through AutoModelForCausalLM, whose layer names fit no other class."""
        if self.adapter is None or architecture.auto_class(self.config) is AutoModelForCausalLM:
            return False
        with torch.device("meta"):
            modules = dict(self._blank(architecture.auto_class(self.config), torch.float32).named_modules())
        adapted = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in self.adapter_tensors}
        return not any(name in modules for name in adapted if name.count(".") > 1)

    @property
    def has_adapter(self) -> bool:
        """Return whether the model already has an adapter, stored or loaded."""
        return self.adapter is not None or unwrapped(self.loaded) is not self.loaded

    def trains_adapter(self, lora: LoraConfig) -> bool:
        """Return whether training tunes an adapter, new or existing, instead of all weights."""
        return lora.rank is not None or self.has_adapter

    @property
    def portable_base(self) -> str:
        """Return the base's absolute path or hub name, which an adapter records so that it loads from any folder."""
        assert self.base is not None
        return str(Path(self.base).resolve()) if Path(self.base).is_dir() else self.base

    def without_weights(self, dtype: torch.dtype) -> Any:
        """Build the base model with uninitialised weights. They are never written, so they take no memory yet."""
        return self._blank(self.auto_class, dtype)

    def on_meta(self) -> Any:
        """Build the base model on the meta device, to inspect its structure."""
        with torch.device("meta"):
            return self.without_weights(torch.float32)

    def _blank(self, auto: Any, dtype: torch.dtype) -> Any:
        with no_init_weights():
            config = copy.deepcopy(self.config)
            return auto.from_config(config, dtype=dtype, trust_remote_code=self.settings.trust_remote_code)

    @cached_property
    def weight_files(self) -> list[Path]:
        """Return the paths of the base model's weight files, downloading them if needed."""
        assert self.base is not None
        return self._weights(self.base, self.base_revision, "model.safetensors", "pytorch_model.bin")

    @cached_property
    def adapter_files(self) -> list[Path]:
        """Return the paths of the adapter's weight files, downloading them if needed.

        Without an adapter there are none.
        """
        if self.adapter is None:
            return []
        return self._weights(self.adapter, self.settings.revision, "adapter_model.safetensors", "adapter_model.bin")

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the weights, config, adapter and custom code. It does not depend on any path or name."""
        digest = xxhash.xxh3_128()
        # The file itself, where there is one: a parsed config gains defaults with each transformers release.
        config_file = self.base and find_file(self.base, "config.json", self.base_revision)
        entries = json.loads(config_file.read_bytes()) if config_file else self.config.to_dict()
        described = {key: value for key, value in entries.items() if key not in _INCIDENTAL_KEYS}
        digest.update(json.dumps(described, sort_keys=True, default=str).encode())
        if self.rewards:
            digest.update(b"rewards")
        own = type(unwrapped(self.loaded) if self.loaded is not None else self.config)
        if self.loaded is None:
            own = model_class(self.config, self.auto_class) or own
        if not own.__module__.startswith("transformers."):
            with suppress(OSError, TypeError):  # a class typed into a notebook has no file
                digest.update(Path(inspect.getfile(own)).read_bytes())
        if self.loaded is None:
            for file in (*self.weight_files, *self.adapter_files):
                digest.update(file_digest(file).encode())
            adapters = [] if self.adapter is None else [_adapter_config(self.adapter, self.settings.revision)]
        else:
            for name, tensor in self.loaded.state_dict().items():
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            adapters = [config.to_dict() for config in getattr(self.loaded, "peft_config", {}).values()]
        for adapter in adapters:
            digest.update(repr([adapter.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]).encode())
        return digest.hexdigest()

    def _weights(self, name: str, revision: str | None, safe: str, pickled: str) -> list[Path]:
        for filename in (safe, pickled):
            whole = find_file(name, filename, revision)
            index = None if whole else find_file(name, f"{filename}.index.json", revision)
            if whole is None and index is None:
                continue
            if filename == pickled and not self.settings.allow_pickle:
                raise InputError(
                    f"{self.key}: {name} has only pickled weights ({pickled}), which can run code as they load. "
                    "Set model.allow_pickle=true if you trust them."
                )
            if index is None:
                assert whole is not None
                return [whole]
            with explained(f"{self.key}: cannot read the weights of {name}"):
                shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
                return [Path(cached_file(name, shard, revision=revision)) for shard in shards]
        absent = f"{name} holds no weights ({safe}). Name a folder that save_pretrained wrote."
        raise InputError(f"{self.key}: {why_unreachable(name, safe, revision) or absent}")


def find_model(
    settings: ModelConfig,
    loaded: Any = None,
    key: str = "model.path",
    *,
    adapter_base: str | None = None,
    processor: Any = None,
) -> ModelSource:
    """Locate a model and read its config, without loading weights.

    `loaded` and `processor` are objects that a Python caller has passed. `adapter_base` replaces the base that an
    adapter names, which may have moved.
    """
    run_imports(settings.imports)
    if loaded is not None:
        if not hasattr(getattr(loaded, "config", None), "get_text_config"):
            raise InputError(f"model: expected a path or a transformers model, got {type(loaded).__name__}.")
        if unwrapped(loaded) is loaded and any(hasattr(module, "base_layer") for module in loaded.modules()):
            raise InputError(
                "model: it holds adapter layers, from an earlier run or from transformers, but is no PeftModel. "
                "Pass the adapter's folder to train it further, or load the base model afresh."
            )
        dtype = next(weight.dtype for weight in unwrapped(loaded).parameters() if weight.is_floating_point())
        return ModelSource(
            settings, unwrapped(loaded).config, loaded=loaded, stored_dtype=dtype, loaded_processor=processor
        )
    assert settings.path
    base, revision, adapter = str(Path(settings.path).expanduser()), settings.revision, None
    if Path(base).is_file():
        raise InputError(f"{key}: {base} is a file. Name the folder that holds config.json and the weights.")
    if (Path(base) / "run.json").exists():
        raise InputError(f"{key}: {base} is a run folder. Its model is {Path(base) / 'model'}.")
    # First, since many trainers save the base model's config.json beside an adapter.
    if find_file(base, "adapter_config.json", revision) is not None:
        adapter, described = base, _adapter_config(base, revision)
        base, revision = adapter_base or described.get("base_model_name_or_path") or "", described.get("revision")
        if not base or find_file(base, "config.json", revision) is None:
            reason = base and why_unreachable(base, "config.json", revision)
            raise InputError(
                f"{key}: the adapter {adapter} belongs to {base!r}, which was not found. "
                "Correct base_model_name_or_path in its adapter_config.json."
                + (f" If that is right: {reason}" if reason else "")
            )
    elif find_file(base, "config.json", revision) is None:
        absent = f"found no model at {settings.path!r}: there is no config.json there. Check the spelling."
        raise InputError(f"{key}: {why_unreachable(base, 'config.json', revision) or absent}")
    hint = "For a class of your own set model.imports; for code that comes with it, model.trust_remote_code=true."
    with explained(f"{key}: cannot read the config of {base}", hint):
        config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=settings.trust_remote_code)
    if not architecture.is_causal_lm(config, settings.trust_remote_code):
        raise InputError(f"{key}: {base} ({config.model_type}) is not a causal language model. {hint}")
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    return ModelSource(
        settings, config, base, revision, adapter, key=key, stored_dtype=dtype, loaded_processor=processor
    )


def find_reference(path: str, policy: ModelSource, tokenizer: Any, key: str = "reference.path") -> ModelSource:
    """Locate a model to compare the policy with, and raise `InputError` unless it has the same vocabulary."""
    other = find_model(policy.settings.model_copy(update={"path": path, "revision": None}), key=key)
    has_tokenizer = policy.settings.tokenizer is None and _tokenizer_location(other) is not None
    if other.vocab_size < min(policy.vocab_size, len(tokenizer)) or (
        has_tokenizer and load_tokenizer(other).get_vocab() != tokenizer.get_vocab()
    ):
        raise InputError(
            f"{key}: {path} has another tokenizer than the model, so their scores cannot be compared. "
            "Name a model with the same vocabulary."
        )
    return other


def load_tokenizer(source: ModelSource) -> Any:
    """Load the tokenizer from `model.tokenizer`, or else from the adapter or its base."""
    settings, location = source.settings, _tokenizer_location(source)
    if location is None and source.loaded is not None:
        raise InputError("A loaded model needs its tokenizer: pass tokenizer=, too.")
    if location is None:
        name, revision = (settings.tokenizer, None) if settings.tokenizer else (source.base, source.base_revision)
        if reason := why_unreachable(str(Path(str(name)).expanduser()), "tokenizer_config.json", revision):
            raise InputError(f"Found no tokenizer at {name}: {reason}")
        raise InputError(
            f"Found no tokenizer at {settings.tokenizer or settings.path}. Set model.tokenizer to a folder or "
            "hub name that has one."
        )
    with explained(f"model.tokenizer: cannot load the tokenizer of {location[0]}"):
        tokenizer = AutoTokenizer.from_pretrained(
            location[0], revision=location[1], trust_remote_code=settings.trust_remote_code
        )
        # Some multimodal checkpoints give their template to the processor alone.
        if tokenizer.chat_template is None and (file := find_file(location[0], "chat_template.json", location[1])):
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer


def _tokenizer_location(source: ModelSource) -> tuple[str, str | None] | None:
    locations = [(source.adapter, source.settings.revision), (source.base, source.base_revision)]
    if source.settings.tokenizer:
        locations = [(str(Path(source.settings.tokenizer).expanduser()), None)]
    for name, revision in locations:
        files = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
        if name and any(find_file(name, file, revision) for file in files):
            return name, revision
    return None


def run_imports(imports: str | list[str]) -> None:
    """Import the modules or `.py` files of `model.imports`."""
    for name in [imports] if isinstance(imports, str) else imports:
        folder, module = (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
        sys.path.insert(0, str(folder.expanduser().resolve()))
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(
                f"model.imports: importing {name} failed: {type(error).__name__}: {first_line(error)}. "
                "Name a module that Python can find, or a .py file."
            ) from error
        finally:
            sys.path.pop(0)


@contextmanager
def explained(what: str, hint: str = "Check that its files are whole.") -> Iterator[None]:
    """Turn any error except running out of memory into an `InputError` that begins with `what` and ends with `hint`.

    Libraries raise errors of many types for a damaged or unexpected file.
    """
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what}: {first_line(error).rstrip('.')}. {hint}") from error


def _adapter_config(name: str, revision: str | None) -> dict[str, Any]:
    with explained(f"Cannot read adapter_config.json of {name}"):
        return dict(json.loads(Path(cached_file(name, "adapter_config.json", revision=revision)).read_text()))
