"""Having a server sample from new weights, where its API allows that. It must see the same files as this process."""

from __future__ import annotations

from pathlib import Path

from preftune.core.errors import InputError
from preftune.sampling.client import Client, ServerError
from preftune.sampling.journal import key_of
from preftune.sampling.sampler import Weights

_NEW_ADAPTER, _NEW_WEIGHTS = "/v1/load_lora_adapter", "/update_weights_from_disk"
_WHAT_WORKS = (
    "Full tuning works with SGLang, and with `transformers serve` started without a model. LoRA works with vLLM "
    "started with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True. Or remove sample.server."
)


class Reloader:
    def __init__(self, client: Client, adapted: bool, links: Path) -> None:
        """`links` is a folder of our own. It refuses a server that would go on with stale weights."""
        self._client, self._adapted, self._links = client, adapted, links
        able = (
            _NEW_ADAPTER in client.routes if adapted else client.kind == "transformers" or _NEW_WEIGHTS in client.routes
        )
        if not able:
            what = "adapter" if adapted else "weights"
            raise InputError(f"{client.name} has no known way to load each round's {what}. {_WHAT_WORKS}")
        self._loaded: tuple[object, str] | None = None

    def serve(self, weights: Weights, name: str) -> str:
        """The name under which the server now has `weights`. `name` is that of the model it was started with."""
        assert weights.folder is not None
        if self._loaded is None or self._loaded[0] != weights.version:
            folder = weights.folder()
            if self._adapted and not (folder / "adapter_config.json").exists():
                return name
            try:
                self._loaded = weights.version, self._load(self._linked(folder, key_of(weights.version)), name)
            except InputError as error:
                raise InputError(f"{error}\nIt must be able to read {self._links}. {_WHAT_WORKS}") from None
        return self._loaded[1]

    def _load(self, folder: Path, name: str) -> str:
        client = self._client
        if self._adapted:
            if folder.name not in client.models():
                client.post(client.root + _NEW_ADAPTER, {"lora_name": folder.name, "lora_path": str(folder)}, str)
            return folder.name
        if client.kind == "transformers":  # it loads whichever folder a request names
            client.choices("/completions", {"model": str(folder), "prompt": "Hi", "max_tokens": 1})
            return str(folder)
        reply = client.post(client.root + _NEW_WEIGHTS, {"model_path": str(folder)})
        if not (isinstance(reply, dict) and reply.get("success") is True):
            raise ServerError(f"{client.name} did not load {folder}. Check its log.")
        return name

    def _linked(self, files: Path, name: str) -> Path:
        """Named by content, since servers cache by name and would not notice new weights under an old one."""
        folder = self._links / name
        folder.mkdir(parents=True, exist_ok=True)
        for file in files.iterdir():
            (folder / file.name).unlink(missing_ok=True)
            (folder / file.name).symlink_to(file.resolve())
        return folder
