"""Writing a model folder that transformers loads."""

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
from qarl.model.files import write_json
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
        # The first rank writes. The others only send it their rows.
        for name in shapes:
            whole(name)
        return
    # One of several ranks has room for no more than it holds already.
    num_weights = sum(math.prod(shape) for shape in shapes.values())
    own_bytes = num_weights * dtype.itemsize // ranks.size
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
    config_changes: dict[str, Any],
    shard_bytes: int | None = None,
) -> None:
    """Write the tensors, with the source's config and tokenizer."""
    out.mkdir(parents=True, exist_ok=True)
    _write_shards(out, _split_into_shards(tensors, shard_bytes or SHARD_BYTES))

    config = source.raw_config | config_changes
    config.pop("torch_dtype", None)  # The older name of dtype, which would contradict it.
    config.pop("auto_map", None)  # It names code, which is not copied.
    write_json(out / "config.json", config)
    if source.generation_config.exists():
        shutil.copyfile(source.generation_config, out / source.generation_config.name)
    source.save_tokenizer(out)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """The file gets the usual permissions. safetensors' own would keep out a server that runs as another user."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata or {"format": "pt"})
    path.chmod(mode)


def _write_shards(out: Path, shards: Iterable[dict[str, Tensor]]) -> None:
    # A shard's final name holds the number of shards, which is known only after the last.
    names_by_shard: list[list[str]] = []
    total_size = 0
    for index, shard in enumerate(shards):
        write_tensors(out / f"shard-{index}", shard)
        names_by_shard.append(list(shard))
        total_size += sum(tensor.nbytes for tensor in shard.values())

    num_shards = len(names_by_shard)
    if num_shards == 1:
        (out / "shard-0").rename(out / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(names_by_shard):
        file = f"model-{index + 1:05}-of-{num_shards:05}.safetensors"
        (out / f"shard-{index}").rename(out / file)
        weight_map |= dict.fromkeys(names, file)
    listing = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(out / "model.safetensors.index.json", listing)


def _split_into_shards(tensors: Iterable[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > max_bytes:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard
