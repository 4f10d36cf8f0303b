"""What every family must do, through the public interface. The quick tests take one scheme for each."""

import pytest
import tiny
import torch
from backends import same_bits
from safetensors.torch import load_file

import qarl
from qarl.export.folder import export
from qarl.export.live import LiveExport
from qarl.quant.formats import SCHEMES

# Both are longer than any tiny model's window.
PROMPT, RESPONSE = tiny.random_ids(21), tiny.random_ids(20, seed=1)


def logprobs(policy):
    return policy.logprobs(PROMPT, RESPONSE)


def check_training(path, out, scheme, **settings):
    """Two exact steps that move the policy, which is then saved and exported in every bit."""
    learner = qarl.Learner(path, scheme, **settings)
    before = logprobs(learner.policy)
    for seed in range(2):
        rollouts = learner.policy.generate([PROMPT, PROMPT[:2]], samples=2, max_new_tokens=6, seed=seed)
        assert learner.forward_backward(rollouts, [1.0, -1.0, 0.5, -0.5])["mismatch/max_abs"] == 0
        learner.optim_step(1e-3)
    after = logprobs(learner.policy)
    assert after.isfinite().all() and not torch.equal(after, before)

    learner.save(out / "saved")
    assert same_bits(logprobs(qarl.load(out / "saved")), after)
    export(str(out / "saved"), out / "codes", "compressed-tensors", {}, plain_experts=True)
    # An export with nothing quantized names no scheme.
    assert same_bits(logprobs(qarl.load(out / "codes", scheme if scheme == "bf16" else None)), after)

    # What a vLLM server is sent.
    sent = dict(LiveExport(lambda: learner.state.sampler_model().weights).tensors())
    stored = load_file(out / "codes/model.safetensors")
    assert sent.keys() == stored.keys()
    assert [name for name in stored if not same_bits(sent[name], stored[name])] == []


@pytest.mark.parametrize(("family", "scheme"), tiny.each_family_with(SCHEMES, shift=1))
def test_it_is_calibrated_trained_saved_and_exported_exactly(tiny_model, tmp_path, caplog, family, scheme):
    check_training(tiny_model(family), tmp_path, scheme)
    assert "config.json" not in caplog.text


@pytest.mark.parametrize("family", tiny.each_family(quick=["gemma3_text", "qwen3_5_moe_text"]))
def test_it_trains_with_lora_and_an_int8_cache(tiny_model, tmp_path, family):
    check_training(tiny_model(family), tmp_path, "w8a8", lora_rank=2, kv_cache="int8")
