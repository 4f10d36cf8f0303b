"""Merging a PEFT LoRA adapter into its base model's weights. export/adapter.py writes the same layout."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from qarl.errors import QarlError
from qarl.model.adapter_config import AdapterConfig
from qarl.model.config import EMBEDDING, LM_HEAD, ModelConfig, adapter_names
from qarl.model.layouts import Piece, pieces
from qarl.model.multimodal import of_text_model
from qarl.model.tensor_files import Header, TensorFiles

_PREFIX = "base_model.model."
_HEAD = f"{LM_HEAD}.weight"


class _Factors(NamedTuple):
    piece: Piece
    a: Header
    b: Header
    scale: float


class StoredAdapter:
    def __init__(self, file: Path, settings: AdapterConfig, config: ModelConfig) -> None:
        """Refuses a tensor that is misshapen or unused."""
        self._file = file
        self._files = TensorFiles([file])
        self._settings = settings
        self._factors: dict[str, list[_Factors]] = {}
        in_base = {name.removeprefix(_PREFIX): header for name, header in self._files.headers.items()}
        self._headers = of_text_model(in_base)
        unused = set(self._headers.values())
        for name, shape in config.shapes.items():
            if len(shape) == 1 or name == f"{EMBEDDING}.weight":
                continue
            # Adapters from before transformers stacked the experts have the published names.
            found = self._find(pieces(name, config.shapes, config.layouts.in_memory))
            self._factors[name] = found or self._find(pieces(name, config.shapes, config.layouts.published))
            for factors in self._factors[name]:
                unused -= {factors.a, factors.b}
        # peft saves the weight of a head that it adapts, and loads that in place of the base model's.
        self._head = self._headers.get(f"{LM_HEAD}.base_layer.weight")
        if self._head and self._factors.get(_HEAD) and self._head.shape == config.shapes[_HEAD]:
            unused.remove(self._head)
        if unused:
            raise QarlError(
                f"{file} holds {min(unused).name}, and qarl merges only LoRA on projections, routers and an untied "
                "head (`target_modules`). Merge the adapter with peft's `merge_and_unload`, and save the result."
            )

    def merge(self, name: str, weight: Tensor) -> Tensor:
        """The base model's weight plus its adapter, in fp32. One that has no adapter is returned as it is."""
        if not self._factors.get(name):
            return weight
        with self._files.opened() as read:
            if name == _HEAD and self._head:
                weight = read(self._head)
            merged = weight.float()
            for piece, a_header, b_header, scale in self._factors[name]:
                a, b = read(a_header).float(), read(b_header).float()
                if len(piece.stored_shape) == 3:
                    # From [experts × rank, K] and [N, rank × experts] to [experts, rank, K] and [experts, N, rank].
                    num_experts = piece.stored_shape[0]
                    a = a.unflatten(0, (num_experts, -1))
                    b = b.unflatten(1, (-1, num_experts)).permute(2, 0, 1)
                merged[piece.part] += (b[piece.stored_part] @ a) * scale
        if not merged.isfinite().all():
            raise QarlError(f"the adapter of {name} in {self._file} holds NaN or infinite values. Use an earlier copy.")
        return merged

    def _find(self, weight_pieces: list[Piece]) -> list[_Factors]:
        found = []
        for piece in weight_pieces:
            module, target = self._names_in_peft(piece.stored)
            a, b = (self._headers.get(name) for name in adapter_names(module))
            if a is None or b is None:
                continue
            target = _with_prefix_of(a, target)
            *experts, num_outputs, num_inputs = piece.stored_shape
            width = self._settings.rank(target) * (experts[0] if experts else 1)
            if not width or (a.shape, b.shape) != ((width, num_inputs), (num_outputs, width)):
                raise QarlError(
                    f"the factors of {module} in {self._file} have shapes {a.shape} and {b.shape}, which do not fit "
                    "the base model and the rank. Check base_model_name_or_path, r and rank_pattern."
                )
            found.append(_Factors(piece, a, b, self._settings.scale(target)))
        return found

    def _names_in_peft(self, stored: str) -> tuple[str, str]:
        """The module that holds a weight's factors, and the name that the patterns are matched against."""
        module, _, parameter = stored.rpartition(".")
        if not self._is_target_parameter(stored):
            name = stored.removesuffix(".weight")
            return name, name
        # peft wraps a module once for each of its target parameters, the first one innermost.
        is_wrapped_again = parameter == "gate_up_proj" and self._is_target_parameter(f"{module}.down_proj")
        return f"{module}.base_layer" if is_wrapped_again else module, stored

    def _is_target_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self._settings.target_parameters or [])


def _with_prefix_of(factor: Header, name: str) -> str:
    """A name in the text model as peft saw it. In a multimodal model, more comes before `layers.`."""
    prefix, layers, _ = factor.name.removeprefix(_PREFIX).partition("layers.")
    return prefix + name.removeprefix("model.") if layers else name
