import gc
import json
import weakref

import pytest
import tiny
import torch
import transformers

import qarl
from qarl.cli import main
from qarl.evaluate import scheme_costs
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.quant.formats import dequantize, quantize
from qarl.quant.settings import QuantSettings

SMALL = ["--max-problems", "2", "--max-new-tokens", "20"]


def mismatch(capsys, *arguments):
    assert main(["mismatch", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def one_prompt(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Count to ten."}\n')
    return tmp_path / "prompts.jsonl"


def test_an_aligned_learner_has_no_gap_and_a_bf16_learner_has_one(tiny_model, capsys):
    schemes = mismatch(capsys, tiny_model("granitemoe"), *SMALL)["schemes"]
    assert list(schemes) == ["bf16", "w8a8", "w4a8", "w4a16", "fp8"]
    for name, row in schemes.items():
        for part in (row, *row["by_position"]):
            assert part["aligned_learner"] == {"max_abs": 0, "kl": 0}
            assert (part["bf16_learner"]["kl"] > 0) == (part["kl_from_bf16"] > 0) == (name != "bf16")
        assert sum(span["tokens"] for span in row["by_position"]) == row["tokens"]
        routed = row["routed_differently"]
        assert routed["tokens"] / 2 <= routed["token_layer_pairs"] <= routed["tokens"] < 1
    assert schemes["bf16"]["routed_differently"]["tokens"] == 0 < schemes["w4a16"]["routed_differently"]["tokens"]
    assert schemes["w4a16"]["weight_bytes"] < schemes["w8a8"]["weight_bytes"] < schemes["bf16"]["weight_bytes"]


def test_the_kl_is_that_of_transformers_on_rounded_weights_in_any_chunks(tiny_model, one_prompt, capsys, monkeypatch):
    monkeypatch.setattr(scheme_costs, "_LOGITS_PER_CHUNK", 7 * 269)
    path = tiny_model("llama")
    flags = ["--scheme", "w4a16", "--group-size", 16, "--unquantized", "down_proj", "--temperature", 0.7]
    flags += ["--calibration", "none"]
    row = mismatch(capsys, path, "--data", one_prompt, "--max-new-tokens", 24, *flags)["schemes"]["w4a16"]

    [rollout] = qarl.load(path, "bf16").generate(["Count to ten."], 1, 24, 0.7)
    model = transformers.AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)

    def logprobs():
        logits = model(torch.tensor([rollout.prompt_ids + rollout.token_ids])).logits
        return (logits[0, len(rollout.prompt_ids) - 1 : -1] / 0.7).log_softmax(1)

    before = logprobs()
    settings = QuantSettings(scheme="w4a16", group_size=16, unquantized="down_proj")
    for name, scheme in make_plan(ModelFolder(path).config, settings).items():
        weight = model.get_parameter(f"{name}.weight")
        weight.copy_(dequantize(quantize(weight, scheme)))
    kl = torch.nn.functional.kl_div(logprobs(), before, log_target=True, reduction="none").sum(1)
    assert row["kl_from_bf16"] == pytest.approx(kl.mean().item(), rel=0.03)
    by_position = [span["kl_from_bf16"] for span in row["by_position"]]
    assert by_position == pytest.approx([kl[:16].mean().item(), kl[16:].mean().item()], rel=0.03)
    assert row["routed_differently"] is None


def test_the_gap_is_measured_on_the_schemes_own_samples(tiny_model, one_prompt, capsys):
    path = tiny_model("qwen2")
    row = mismatch(capsys, path, "--data", one_prompt, "--scheme", "w4a8", "--max-new-tokens", 12)["schemes"]["w4a8"]
    [rollout] = qarl.load(path, "w4a8").generate(["Count to ten."], 1, 12)
    ratio = (qarl.load(path, "bf16").logprobs(rollout.prompt_ids, rollout.token_ids) - rollout.logprobs).exp()
    expected = {"max_abs": ratio.log().abs().max().item(), "kl": (ratio - 1 - ratio.log()).mean().item()}
    assert row["bf16_learner"] == pytest.approx(expected, rel=1e-3)


def test_the_same_experts_in_another_order_are_not_a_different_route(tiny_model, capsys):
    path = tiny_model("qwen3_moe", num_experts_per_tok=5)
    row = mismatch(capsys, path, "--scheme", "w4a16", *SMALL)["schemes"]["w4a16"]
    assert row["routed_differently"] == {"tokens": 0, "token_layer_pairs": 0}


def test_at_most_two_models_are_held_without_help_from_the_collector(tiny_model, capsys, monkeypatch):
    alive, counts = weakref.WeakSet(), []

    class Counted(scheme_costs.Transformer):
        def __init__(self, *arguments, **keywords):
            alive.add(self)
            counts.append(len(alive))
            super().__init__(*arguments, **keywords)

    monkeypatch.setattr(scheme_costs, "Transformer", Counted)
    gc.disable()
    try:
        mismatch(capsys, tiny_model("llama"), "--max-problems", 1, "--max-new-tokens", 2)
    finally:
        gc.enable()
    assert counts == [1] + [2] * 9


def test_the_table_has_each_scheme_and_progress_goes_to_standard_error(tiny_model, capsys):
    assert main(["mismatch", str(tiny_model("qwen3_moe")), "--scheme", "w8a8", "--scheme", "fp8", *SMALL]) == 0
    out, err = capsys.readouterr()
    assert all(text in out for text in ("w8a8", "fp8", "17-20", "Routed differently"))
    assert "w4a16" not in out
    assert "measuring fp8" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scheme", "int3"], "invalid choice"),
        (["--temperature", "0"], "--temperature"),
        (["--group-size", "64"], "--group-size 32"),
        (["--unquantized", "nothing"], "matches no layer"),
        (["--max-new-tokens", "512"], "positions"),
        (["--data", "absent.csv"], "no such file"),
    ],
)
def test_bad_input_is_refused_before_weights_are_read(tmp_path, tiny_model, capsys, flags, message):
    (tmp_path / "config.json").write_bytes((tiny_model("llama") / "config.json").read_bytes())
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert main(["mismatch", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err
