"""`preftune export`: a Hugging Face folder or a GGUF file from any checkpoint, in one process."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from preftune.config import load_config, load_run_config
from preftune.core.console import log
from preftune.core.errors import InputError, RunError, first_line
from preftune.core.key_usage import Command, idle_keys
from preftune.core.new_output import check_new_folder, new_folder
from preftune.evaluation.stored_run import StoredRun, weights_fingerprint
from preftune.exporting.choices import checked_converter, needs_merging
from preftune.folders.export_guard import refuse_harmed, say_evidence, weigh_evidence
from preftune.gguf.programs import gguf_type

_DTYPE_NAMES = {
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "fp32": "fp32",
    "float32": "fp32",
}


def export(
    run: Path,
    out: Path,
    checkpoint: str | int,
    merge: bool,
    settings: dict[str, Any],
    overrides: Sequence[str] = (),
    dtype: Any = None,
    rows: Any = None,
    force: bool = False,
) -> Path:
    """Write a run's checkpoint to `out`, and return that path.

    With `dtype`, the run's held-out data is scored again in it, or else the data in `settings` or `rows`.
    """
    asked = load_config(None, settings, overrides)
    if idle := idle_keys(asked, Command.EXPORT, even_defaults=True):
        raise InputError(f"{idle[0]}: an export takes only model and data settings, such as model.path.")
    names_data = rows is not None or any(asked.data.model_dump(exclude_defaults=True))
    if dtype is None and names_data:
        raise InputError("An export reads data only to score it in another precision. Add --dtype, or leave it out.")
    kind = None if dtype is None else gguf_type(str(dtype))
    if dtype is not None and not (dtype := kind or _DTYPE_NAMES.get(str(dtype).removeprefix("torch."))):
        raise InputError("--dtype: expected bf16, fp16, fp32, or a type of llama.cpp's: q8_0, q4_k_m, gguf-f16, ...")
    if dtype and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("preftune export runs in one process. Start it without torchrun.")
    stored = StoredRun.open(run, takes_rounds=True)
    folder, out = stored.folder, out.expanduser()
    record, config = folder.record(), load_run_config(folder.config_file, settings, overrides)
    check_new_folder(out)
    converter = None if kind is None else checked_converter(kind, record)
    merge = merge or (record["adapter"] and (kind is not None or needs_merging(folder, config, dtype)))
    if merge and not record["adapter"]:
        raise InputError(f"{folder.path} tuned every weight, so there is no adapter to merge. Leave out --merge.")
    if record["adapter"] and config.model.path is None:
        raise InputError(
            "This run's base model was passed from Python, so it cannot be loaded again. "
            "Its adapter is in the run's model folder; for other checkpoints, train from a saved model."
        )
    from preftune.exporting.gguf_file import staging_dtype_of, write_gguf
    from preftune.exporting.weights import choose_checkpoint, write_weights
    from preftune.folders.model_card import write_card
    from preftune.folders.model_folder import WriteError

    chosen = choose_checkpoint(stored, config, str(checkpoint))
    evaluations = weigh_evidence(stored, chosen, force)
    rescoring = None
    if dtype not in (None, "fp32"):
        from preftune.exporting.rescoring import Rescoring

        try:
            rescoring = Rescoring(stored, asked, config, rows)
        except InputError as error:
            if names_data:
                raise
            log.warning(f"What {dtype} costs this model is not measured. {error}")
    try:
        with new_folder(out) as draft:
            staged, saved_as = draft, dtype
            if kind is not None:
                staged, saved_as = draft.with_name("staged"), staging_dtype_of(kind, record)
            model = write_weights(folder, config, staged, chosen, merge, saved_as)
            # `preftune eval --model` may have judged an earlier export of these very weights.
            more = [one for one in stored.evaluations([weights_fingerprint(staged)]) if one not in evaluations]
            refuse_harmed(stored, more, force)
            say_evidence(stored, evaluations := evaluations + more)
            if rescoring is not None:
                rescoring.score_exact(model, merge)
            del model
            if kind is not None and converter is not None:
                file = write_gguf(converter, config, staged, str(saved_as), kind, draft)
                if rescoring is not None:
                    rescoring.finish_gguf(file, kind, converter, force)
            elif rescoring is not None:
                rescoring.finish(draft, str(dtype))
            write_card(
                folder, draft, stored.final_step if chosen is None else chosen.step, stored.verdicts(evaluations)
            )
    except (OSError, WriteError) as error:
        reason = first_line(error.__cause__ or error).rstrip(".")
        raise RunError(
            f"Cannot write {out}: {reason}. The run is unchanged: make room, or name another --out."
        ) from error
    return out
