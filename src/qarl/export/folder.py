"""An export's folder: what goes in it, and that it appears whole or not at all."""

import importlib.util
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.export.adapter import write_adapter
from qarl.export.card import write_card
from qarl.export.checkpoint import CheckpointModel
from qarl.export.gguf.file import GGUF_FILE, GgufFile
from qarl.kernels.select import select_kernels
from qarl.model.brought_settings import PROMPT_SETTINGS
from qarl.model.folder import ModelFolder
from qarl.model.plan import Plan, make_plan
from qarl.model.saving import save_model
from qarl.model.weights import Rounder
from qarl.quant.dither import dither
from qarl.quant.settings import CacheName, CacheSettings, QuantSettings
from qarl.run import files
from qarl.run.identity import Identity, stored_settings
from qarl.sample.calibration import find_calibration
from qarl.sample.policy_settings import inherited
from qarl.settings import flag, only, user_path

logger = logging.getLogger(__name__)

FORMATS = ("hf", "compressed-tensors", "gguf", "peft")
_READ_FIRST = ("config.json", "adapter_config.json", GGUF_FILE)
_REMEDY = "Free some space, or choose another --out."

_Writer = Callable[[Path, Rounder], None]


def export(
    model: str,
    out: Path,
    format: str,
    changes: dict[str, Any],
    plain_experts: bool = False,
    checkpoint: str | None = None,
) -> dict[str, Any]:
    """The JSON of `qarl export`. `changes` are settings of quantization that replace the run's own."""
    run = user_path(model)
    out = user_path(out).resolve()
    trained = stored_settings(run)
    if changes and format not in ("compressed-tensors", "gguf"):
        name = flag(next(iter(changes)))
        raise QarlError(f"{name} applies only to --format compressed-tensors and gguf. Leave it out.")
    if plain_experts and format != "compressed-tensors":
        raise QarlError("--plain-experts applies only to --format compressed-tensors. Leave it out.")
    if checkpoint is not None and not trained:
        raise QarlError(f"{model} is not a run folder, so it has no checkpoints. Name the run, or drop --checkpoint.")

    def chosen_model() -> ModelFolder:
        return ModelFolder(model) if checkpoint is None else CheckpointModel(run, checkpoint)

    scheme = None
    with _new_folder(out) as draft:
        if format == "hf":
            _write_bf16(draft, chosen_model(), trained)
        elif format == "peft":
            if not trained.get("lora_rank"):
                raise QarlError(
                    f"{model} is not a run trained with --lora-rank, so it has no adapter. Use --format hf."
                )
            adapted = CheckpointModel(run, checkpoint or "last", factors_only=True)
            write_adapter(draft, adapted, Identity.read(run))
        else:
            settings = QuantSettings.parse(inherited(model, QuantSettings.model_fields, changes))
            scheme = settings.scheme
            source = chosen_model()
            plan = _plan(source, settings, trained)
            # Calibrating can take minutes, so whatever can be refused is refused before it.
            write: _Writer
            if format == "gguf":
                write = GgufFile(source, plan).write
            else:
                cache = CacheSettings.parse(inherited(model, CacheSettings.model_fields, {}))
                write = _compressed_writer(source, plan, plain_experts, cache.for_scheme(scheme))
            kernels = select_kernels()
            calibration = find_calibration(source, settings, kernels, run if trained else None)
            write(draft, Rounder(source.config, kernels, source, calibration))
        write_card(draft, inherited(model, PROMPT_SETTINGS, {}))

    written = [path for path in out.rglob("*") if path.is_file()]
    return {
        "out": str(out),
        "format": format,
        "scheme": scheme,
        "bytes": sum(path.stat().st_size for path in written),
        "files": sorted(path.relative_to(out).as_posix() for path in written),
    }


def _write_bf16(out: Path, source: ModelFolder, trained: dict[str, Any]) -> None:
    """A run's weights are rounded as its sampler's were."""
    dithers = trained.get("calibration") == "auto"
    if trained and not dithers:
        logger.warning(
            "changes of under half a bf16 step are rounded away, which can be most of what a short run learned. The "
            "run's model/ has them all, and runs with --calibration auto keep them on average."
        )

    def value(name: str) -> Tensor:
        return dither(source.value(name), name) if dithers else source.value(name)

    save_model(out, source, value, torch.bfloat16)


def _compressed_writer(source: ModelFolder, plan: Plan, plain_experts: bool, kv_cache: CacheName) -> _Writer:
    if importlib.util.find_spec("compressed_tensors") is None:
        raise QarlError("this format needs its library. Install it: pip install 'qarl-rl[compressed-tensors]'")
    from qarl.export.compressed import write_compressed

    return lambda out, rounder: write_compressed(out, source, plan, rounder, plain_experts, kv_cache)


def _plan(source: ModelFolder, settings: QuantSettings, trained: dict[str, Any]) -> Plan:
    if "scheme" not in settings.model_fields_set:
        raise QarlError(f"{source.name} is not a run folder, so it has no scheme. Name the run, or give --scheme.")
    plan = make_plan(source.config, settings)
    as_trained = QuantSettings.parse(only(trained, QuantSettings.model_fields))
    is_as_trained = plan == make_plan(source.config, as_trained) and settings.calibration == as_trained.calibration
    if trained and not is_as_trained:
        logger.warning("the run was quantized in another way, so these are not the codes that it trained.")
    return plan


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Yield a draft folder, whose files become those of `out` once the block has written them all."""
    with files.writing(out, _REMEDY):
        _refuse_other_files(out)
        # An empty folder that exists may be a mount point or a shell's own, so it is filled and not replaced.
        home = next(folder for folder in [out, *out.parents] if folder.exists())
        draft = home / f"export.{os.getpid()}{files.PARTIAL}"
        draft.mkdir()
        try:
            yield draft
            for entry in [*draft.rglob("*"), draft]:
                files.sync(entry)
            _refuse_other_files(out, but=draft)
            if home == out:
                # Nothing loads a folder that lacks these, so they go last.
                for entry in sorted(draft.iterdir(), key=lambda path: path.name in _READ_FIRST):
                    entry.rename(out / entry.name)
            else:
                out.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(out)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _refuse_other_files(out: Path, but: Path | None = None) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise QarlError(f"--out {out} is a file. Name a new or empty folder.")
    for entry in sorted(out.iterdir()):
        if entry != but and entry.name not in (".DS_Store", "lost+found"):
            raise QarlError(f"--out {out} holds other files ({entry.name}). Name a new or empty folder.")
