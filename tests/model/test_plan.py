import pytest

from qarl.errors import QarlError
from qarl.kernels.select import select_kernels
from qarl.model.families import read_config
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import BF16, SCHEMES
from qarl.quant.settings import QuantSettings


@pytest.fixture
def plan():
    def make(width=576, mlp_width=1536, **settings):
        sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": 12}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        return make_plan(read_config({"model_type": "qwen2", **sizes, **heads}), QuantSettings.parse(settings))

    return make


def unquantized(plan):
    return {name.removeprefix("model.layers.") for name, scheme in plan.items() if scheme.weights is BF16} - {"lm_head"}


@pytest.mark.parametrize(("width", "mlp_width", "group"), [(576, 1536, 64), (1024, 512, 128), (1024, 96, 32)])
def test_the_default_group_is_the_largest_that_fits_every_layer(plan, width, mlp_width, group):
    assert {scheme.group for scheme in plan(width, mlp_width, scheme="w4a16").values() if scheme.grouped} == {group}


def test_a_group_that_does_not_fit_is_refused_with_the_layer_and_one_that_does(plan):
    with pytest.raises(QarlError, match=r"576 inputs of model.layers.0.self_attn.q_proj. Use --group-size 64\."):
        plan(scheme="w4a16", group_size=128)
    with pytest.raises(QarlError, match=r"48 inputs of model.layers.0.mlp.down_proj. Use --group-size 16\."):
        plan(mlp_width=48, scheme="w4a8")
    with pytest.raises(QarlError, match="8-bit scheme"):
        plan(mlp_width=50, scheme="w4a8")


def test_an_unquantized_layer_does_not_limit_the_group(plan):
    assert {scheme.group for scheme in plan(1024, 50, scheme="w4a16", unquantized="down_proj").values()} == {128, None}


def test_unquantized_takes_whole_parts_of_names(plan):
    attention = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
    mlp = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    assert unquantized(plan(unquantized="layers.1")) == {f"1.{name}" for name in attention + mlp}
    assert unquantized(plan(unquantized="layers.*.self_attn")) == {f"{i}.{n}" for i in range(12) for n in attention}
    assert unquantized(plan(unquantized=["layers.[23].mlp.down_proj"])) == {"2.mlp.down_proj", "3.mlp.down_proj"}
    assert unquantized(plan(unquantized=["mlp.gate", "lm_head"])) == set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unquantized": "down"}, "matches no layer"),
        ({"unquantized": "layers.12"}, "matches no layer"),
        ({"unquantized": ["q_proj", "k_proj"]}, "q_proj, k_proj and v_proj"),
        ({"unquantized": "gate_proj"}, "gate_proj and up_proj"),
        ({"unquantized": "lm_head", "head_scheme": "w8a8"}, "--head-scheme"),
    ],
)
def test_an_unquantized_name_that_cannot_be_honoured_is_refused(plan, settings, message):
    with pytest.raises(QarlError, match=message):
        plan(**settings)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "w4a8", "fp8"])
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_routers_and_the_head_stay_in_bf16_and_experts_do_not(tiny_model, family, scheme):
    folder, kernels = ModelFolder(tiny_model(family)), select_kernels()
    model = Transformer(
        Weights.quantize(folder.config, make_plan(folder.config, QuantSettings(scheme=scheme)), kernels, folder)
    )
    for index, layer in enumerate(model.layers):
        moe = layer.mlp
        router = kernels.unpack(moe.router.weight).codes.cpu()
        assert router.equal(folder.value(f"model.layers.{index}.mlp.gate.weight").bfloat16())
        assert moe.gate_up.weight.scheme.weights is moe.down.weight.scheme.weights is SCHEMES[scheme].weights
    assert model.head.weight.scheme.weights is BF16
