"""Putting a GGUF file together."""

from contextlib import closing
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from qarl.export.gguf.architectures import find_architecture
from qarl.export.gguf.blocks import check_plan
from qarl.export.gguf.dimensions import add_dimensions
from qarl.export.gguf.tensors import Tensors
from qarl.export.gguf.vocabulary import add_vocabulary
from qarl.model.folder import ModelFolder
from qarl.model.plan import Plan
from qarl.model.weights import Rounder
from qarl.quant.formats import INT4, INT8

GGUF_FILE = "model.gguf"


class GgufFile:
    def __init__(self, source: ModelFolder, plan: Plan) -> None:
        """This refuses whatever the format cannot hold, and reads no weight."""
        self._plan = plan
        self._architecture = find_architecture(source.config)
        check_plan(source.config, plan)
        self._writer = GGUFWriter(None, self._architecture.name)
        self._writer.add_quantization_version(GGML_QUANT_VERSION)
        self._writer.add_file_type(_file_type(plan))
        add_vocabulary(self._writer, source)
        add_dimensions(self._writer, source.config, self._architecture)

    def write(self, out: Path, rounder: Rounder) -> None:
        """The file starts with every tensor's type, which depends on its scales. So all are held until the last."""
        with closing(self._writer) as writer:
            for name, stored in Tensors(rounder, self._plan, self._architecture):
                writer.add_tensor(name, stored.data.contiguous().numpy(), raw_dtype=stored.type)
            writer.write_header_to_file(out / GGUF_FILE)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()


def _file_type(plan: Plan) -> LlamaFileType:
    """The label that other tools show."""
    formats = {scheme.weights for scheme in plan.values()}
    if INT4 in formats:
        return LlamaFileType.MOSTLY_Q4_0
    return LlamaFileType.MOSTLY_Q8_0 if INT8 in formats else LlamaFileType.MOSTLY_BF16
