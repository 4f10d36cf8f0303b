"""Writing a model folder that transformers loads."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from qarl.distributed.ranks import ALONE, Ranks
from qarl.model.config import ModelConfig
from qarl.model.folder import ModelFolder
from qarl.model.layouts import ALL, pieces

# A shard is held whole while it is written.
SHARD_BYTES = 1 << 30
_LEAST_SHARD_BYTES = 1 << 26


def save_model(
    out: Path, source: ModelFolder, value: Callable[[str], Tensor], dtype: torch.dtype, ranks: Ranks = ALONE
) -> None:
    """Write the weights of which `value` gives each rank's rows, with the source's config and tokenizer."""
    shapes = source.config.shapes

    def whole(name: str) -> Tensor:
        return ranks.gather_rows(value(name), shapes[name][0])

    if ranks.rank:
        for name in shapes:
            whole(name)
        return
    own_bytes = sum(map(math.prod, shapes.values())) * dtype.itemsize // ranks.size
    # One of several ranks has room for no more than it holds already.
    shard_bytes = min(SHARD_BYTES, max(own_bytes, _LEAST_SHARD_BYTES))
    tensors = stored_tensors(source.config, lambda name: whole(name).to("cpu", dtype))
    write_folder(out, source, tensors, {"dtype": str(dtype).removeprefix("torch.")}, shard_bytes)


def stored_tensors(
    config: ModelConfig,
    value: Callable[[str], Tensor],
    in_memory_layout: Container[str] = (),
    left_out: Container[str] = (),
) -> Iterator[tuple[str, Tensor]]:
    """Our weights, one at a time, under the names and shapes that the family is published in.

    Those named in `in_memory_layout` are laid out as transformers holds them instead.
    """
    incomplete: dict[str, list[Tensor]] = defaultdict(list)
    for name in config.shapes:
        if name in left_out:
            continue
        tensor = value(name)
        layout = config.layouts.in_memory if name in in_memory_layout else config.layouts.published
        for piece in pieces(name, config.shapes, layout):
            if piece.part is not ALL:
                # Clone first: safetensors refuses tensors that share memory, as the experts of one stack do.
                yield piece.stored, tensor[piece.part].clone()
            elif piece.stored_part is ALL:
                yield piece.stored, tensor
            else:
                incomplete[piece.stored].append(tensor)
                if sum(part.shape[-2] for part in incomplete[piece.stored]) == piece.stored_shape[-2]:
                    yield piece.stored, torch.cat(incomplete.pop(piece.stored), dim=-2)


def write_folder(
    out: Path,
    source: ModelFolder,
    tensors: Iterable[tuple[str, Tensor]],
    config: dict[str, Any],
    shard_bytes: int | None = None,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    _write_shards(out, _sharded(tensors, shard_bytes or SHARD_BYTES))
    kept = {key: value for key, value in source.raw_config.items() if key not in ("torch_dtype", "auto_map")}
    (out / "config.json").write_text(json.dumps(kept | config, indent=2) + "\n")
    if (generation := source.path / "generation_config.json").exists():
        shutil.copyfile(generation, out / generation.name)
    source.tokenizer.save_pretrained(out)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """With the permissions of any new file. safetensors' own would keep out a server that runs as another user."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def _write_shards(out: Path, parts: Iterable[dict[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    total = 0
    for shard in parts:
        write_tensors(out / f"shard-{len(shards)}", shard)
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = "model.safetensors" if len(shards) == 1 else f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (out / f"shard-{index}").rename(out / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": places}
        (out / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2) + "\n")


def _sharded(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > most_bytes:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard
