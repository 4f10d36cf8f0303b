"""Whole training steps on the Triton kernels: on a GPU, or under the interpreter."""

import os

import pytest
import torch
from backends import same_bits
from tiny import parity

import qarl
from qarl import cli

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no NVIDIA GPU")]
interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1" or os.environ.get("QARL_KERNELS") != "triton",
    reason="the interpreter needs QARL_KERNELS=triton TRITON_INTERPRET=1",
)
devices = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted, id="interpreted"), pytest.param("cuda", marks=on_gpu)]
)
gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])


@devices
@pytest.mark.parametrize(
    ("family", "scheme", "kv_cache", "calibration"),
    [
        ("qwen3", "w8a8", "int8", "none"),
        pytest.param("qwen3_moe", "w4a16", "bf16", "none", marks=pytest.mark.slow),
        pytest.param("qwen3", "w8a8", "int8", "auto", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "w4a16", "bf16", "auto", marks=pytest.mark.slow),
    ],
)
def test_training_moves_the_weights_with_no_mismatch(
    tiny_model, tmp_path, device, family, scheme, kv_cache, calibration
):
    run = qarl.train(
        model=tiny_model(family, num_hidden_layers=1), data=[{"prompt": "2+2", "answer": "4"}], reward=parity,
        out=tmp_path, device=device, scheme=scheme, steps=2, lr=1e-2, prompts_per_step=1, samples_per_prompt=6,
        max_new_tokens=3, temperature=0.7, kv_cache=kv_cache, calibration=calibration,
    )  # fmt: skip
    assert [line["mismatch/max_abs"] for line in run.metrics] == [0, 0]
    assert all(line["weights/flipped"] > 0 for line in run.metrics)


@pytest.mark.slow
@devices
def test_the_doctor_finds_every_scheme_sound(device, capsys):
    assert cli.main(["doctor", "--device", device]) == 0
    assert "triton" in capsys.readouterr().out.splitlines()[0]


@gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_cuda_graphs_change_no_bit(tiny_model, device, family):
    policies = [qarl.load(tiny_model(family), device=device, cuda_graphs=graphs) for graphs in (True, False)]
    replayed, launched = (each.generate(["one", "two words"], samples=40, max_new_tokens=90) for each in policies)
    assert [rollout.token_ids for rollout in replayed] == [rollout.token_ids for rollout in launched]
    assert all(same_bits(policies[0].logprobs(each.prompt_ids, each.token_ids), each.logprobs) for each in replayed)


@gpu
def test_the_cache_and_the_graphs_are_freed_after_a_rollout(tiny_model, device):
    policy = qarl.load(tiny_model(), device=device)
    policy.generate(["warm up"], max_new_tokens=4)
    before = torch.cuda.memory_allocated()
    policy.generate(["one", "two"], samples=64, max_new_tokens=64)
    assert torch.cuda.memory_allocated() == before
