"""Reading a model's weights from its safetensors files, and checking them against its config."""

import math
from pathlib import Path

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.model.config import EMBEDDING, LM_HEAD, ModelConfig
from qarl.model.layouts import Piece, pieces
from qarl.model.multimodal import of_text_model
from qarl.model.stored_codes import StoredCodes, take_codes
from qarl.model.stored_scheme import StoredScheme
from qarl.model.tensor_files import FLOAT_TYPES, TensorFiles


class StoredWeights:
    def __init__(self, files: list[Path], config: ModelConfig, model_name: str, scheme: StoredScheme | None) -> None:
        """Refuses a tensor that is missing, misshapen or unused. `scheme` is that of a quantized checkpoint."""
        self._config = config
        self._model_name = model_name
        self._files = TensorFiles(files)
        self._floats = of_text_model(self._files.headers)
        self._codes: dict[str, StoredCodes] = take_codes(self._floats, scheme) if scheme else {}
        for name, header in self._floats.items():
            if header.dtype not in FLOAT_TYPES:
                raise QarlError(f"{name} in {header.file} is {header.dtype}. Use the unquantized model.")
        if config.tie_word_embeddings:
            self._merge_tied_head()

        self._shapes = {name: stored.shape for name, stored in (self._floats | self._codes).items()}
        self._pieces = {name: self._find_pieces(name) for name in config.shapes}
        used = set()
        for weight_pieces in self._pieces.values():
            for piece in weight_pieces:
                self._check_shape(piece)
                used.add(piece.stored)
        for name in self._shapes:
            # Old checkpoints hold RoPE's frequencies, which follow from the config.
            if name not in used and not name.endswith("rotary_emb.inv_freq"):
                raise QarlError(f"{model_name} holds {name}, which its config.json has no use for. Check the config.")
        self.quantized = self._quantized_matrices()
        """The projections, and the head, that are stored as codes."""

    def read(self, name: str) -> Tensor:
        """One weight in its stored type, or `code * scale` in fp32. No file stays mapped, so nothing is held twice."""
        weight = None
        with self._files.opened() as read:
            for piece in self._pieces[name]:
                codes = self._codes.get(piece.stored)
                tensor = codes.values(read) if codes else read(self._floats[piece.stored])
                if weight is None:
                    weight = torch.empty(self._config.shapes[name], dtype=tensor.dtype)
                weight[piece.part] = tensor[piece.stored_part]
        assert weight is not None
        lowest, highest = torch.aminmax(weight)
        if not math.isfinite(lowest) or not math.isfinite(highest):
            raise QarlError(
                f"{name} in {self._model_name} holds NaN or infinite values. Use an earlier copy of the model."
            )
        return weight

    def scales(self, name: str) -> Tensor:
        """The scales of a weight that is stored as codes."""
        parts = []
        with self._files.opened() as read:
            for piece in self._pieces[name]:
                parts.append(self._codes[piece.stored].scales(read)[piece.stored_part])
        *rows, _ = self._config.shapes[name]
        return torch.cat(parts).view(*rows, -1)

    def _find_pieces(self, name: str) -> list[Piece]:
        """Each weight may be in any of its family's layouts."""
        layouts = self._config.layouts
        for layout in (layouts.published, layouts.in_memory, layouts.per_expert or {}):
            found = pieces(name, self._config.shapes, layout)
            if found[0].stored in self._shapes:
                return found
        return pieces(name, self._config.shapes, layouts.published)

    def _quantized_matrices(self) -> set[str]:
        """Matrices that run as one GEMM must all be codes, or none."""
        quantized: set[str] = set()
        unused = set(self._codes)
        for gemm in self._config.gemms:
            stored = set()
            for name in gemm.shapes:
                stored |= {piece.stored for piece in self._pieces[f"{name}.weight"]}
            if (gemm.is_projection or gemm.name == LM_HEAD) and stored <= unused:
                quantized |= gemm.shapes.keys()
                unused -= stored
        if unused:
            raise QarlError(
                f"the `targets` and `ignore` of {self._model_name} quantize {min(unused)}. qarl quantizes no "
                "embedding, router or tied head, and only all or none of q, k and v, of gate and up, and of a layer's "
                "experts. Use the unquantized model."
            )
        return quantized

    def _merge_tied_head(self) -> None:
        """A tied weight may be stored as the embedding, as the head, or as both."""
        head = self._floats.pop(f"{LM_HEAD}.weight", None)
        if head is None:
            return
        embedding = self._floats.setdefault(f"{EMBEDDING}.weight", head)
        with self._files.opened() as read:
            is_same = embedding is head or torch.equal(read(embedding), read(head))
        if not is_same:
            raise QarlError(
                f"{head.name} in {self._model_name} differs from the embedding. "
                "Set tie_word_embeddings to false in config.json."
            )

    def _check_shape(self, piece: Piece) -> None:
        shape = self._shapes.get(piece.stored)
        if shape == piece.stored_shape:
            return
        fault = f"lacks {piece.stored}" if shape is None else f"has {piece.stored} of shape {shape}"
        raise QarlError(
            f"{self._model_name} {fault}, and config.json implies {piece.stored_shape}. "
            "Check that they belong together."
        )
