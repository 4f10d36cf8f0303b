"""What we send, through vLLM's own models and loader, in every scheme. No kernel runs, so a CPU can check them all."""

import importlib
import importlib.util
from types import SimpleNamespace

import pytest

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed; `make test-vllm` runs these", allow_module_level=True)

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from integration.vllm_server import ON_LOOPBACK, SIZES
from sample.vllm_standin import exported
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import qarl
from qarl.export.live import LiveExport

EXPERTS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
FUSED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
# Those in which vLLM names its parameters as `assert_holds` expects.
FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe", "granite", "granitemoe", "mistral"]
CASES = [(family, {"scheme": scheme}) for family in FAMILIES for scheme in ("bf16", "w8a8", "w4a16", "fp8")]
CASES += [
    ("llama", {"scheme": "w4a16", "head_scheme": "w8a8", "unquantized": "layers.0.self_attn"}),
    ("qwen3_moe", {"scheme": "w4a16", "unquantized": "layers.1"}),
    ("granitemoe", {"scheme": "w8a8", "unquantized": "layers.1"}),
]


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Gives vLLM's model for a folder. Its layers stay as they were loaded, and choose no kernel for experts."""
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    for module, kind in {"wna16": "wna16", "w8a8_int8": "int8", "w8a8_fp8": "fp8"}.items():
        none = lambda *_, **__: (None, None)  # noqa: E731
        monkeypatch.setattr(importlib.import_module(EXPERTS + module), f"select_{kind}_moe_backend", none)

    def build(folder):
        config = EngineArgs(model=str(folder), enforce_eager=True, max_model_len=256).create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            parallel_state.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
            parallel_state.initialize_model_parallel()
            model = initialize_model(config)
        for layer in model.modules():
            if isinstance(getattr(layer, "quant_method", None), QuantizeMethodBase):
                layer.quant_method.process_weights_after_loading = lambda layer: None
        return SimpleNamespace(model=model, config=config)

    yield build
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def assert_holds(theirs, ours):
    """vLLM fuses the same projections as we do, so each of our GEMMs must be one of its parameters, in every value."""
    held = {name.replace("block_sparse_moe", "mlp"): value for name, value in theirs.named_parameters()}
    for linear in ours.weights.linears.values():
        block, _, kind = next(iter(linear.outputs)).rpartition(".")
        if linear.weight is ours.head.weight:
            name = "lm_head." if any(name.startswith("lm_head") for name in held) else "model.embed_tokens."
        elif block.endswith("experts"):
            name = f"{block}.routed_experts.{'w2' if kind == 'down_proj' else 'w13'}_"
        else:
            name = f"{block}.{FUSED.get(kind, kind)}."
        weight = ours.kernels.unpack(linear.weight)
        # vLLM pads a vocabulary.
        rows = slice(weight.shape[0])
        if (packed := held.get(f"{name}weight_packed")) is None:
            codes = held[f"{name}weight"][rows]
            assert codes.dtype == weight.codes.dtype, name
        else:
            codes = unpack_from_int32(packed.data[rows], 4, torch.Size(weight.shape))
        assert torch.equal(codes.float(), weight.unscaled()), name
        if weight.scales is not None:
            assert torch.equal(held[f"{name}weight_scale"][rows].float(), weight.scales.float()), name
        if linear.bias is not None:
            assert torch.equal(held[f"{name}bias"].float(), linear.bias), name
    assert all(torch.equal(held[name].float(), weight) for name, weight in ours.weights.small_weights.items())
    assert torch.equal(held["model.embed_tokens.weight"][: ours.config.vocab_size], ours.weights.embedding)


@pytest.mark.parametrize(("family", "settings"), CASES, ids=str)
def test_vllm_loads_an_export_and_then_a_live_model_tensor_by_tensor(tiny_model, tmp_path, build, family, settings):
    first, second = tiny_model(family, **SIZES), tiny_model(family, **SIZES, initializer_range=0.05)
    theirs = build(exported(first, tmp_path / "served", **settings))
    with set_current_vllm_config(theirs.config):
        get_model_loader(theirs.config.load_config).load_weights(theirs.model, theirs.config.model_config)
        assert_holds(theirs.model, qarl.load(first, **settings)._model())

        ours = qarl.load(second, **settings)._model()
        for value in theirs.model.parameters():
            value.data.view(-1).view(torch.uint8).zero_()
        reload.initialize_layerwise_reload(theirs.model)
        for pair in LiveExport(lambda: ours.weights).tensors():
            theirs.model.load_weights([pair])
        reload.finalize_layerwise_reload(theirs.model, theirs.config.model_config)
        assert_holds(theirs.model, ours)
