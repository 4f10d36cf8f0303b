"""`--sampler vllm` against real vLLM servers on a CPU. `make test-vllm` runs this."""

import importlib.util
import itertools
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed; `make test-vllm` runs these", allow_module_level=True)

import torch
from integration.vllm_server import SIZES, serving
from ranks.launch import train_on
from sample.vllm_standin import connected, exported
from training import runs

import qarl
from qarl.errors import QarlError, StepFailed
from qarl.integrations.vllm import nccl, starting, transfer
from qarl.integrations.vllm.generation import sample
from qarl.model.folder import ModelFolder
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.sampling import Sampling

sys.path.insert(0, str(Path(__file__).parents[2]))

from experiments.int8_sums import onednn_saturates

MENDED = ("--worker-extension-cls", "integration.vllm_mends.Extension")
NCCL = (
    "--worker-extension-cls",
    "integration.vllm_no_nccl.Extension",
    "--weight-transfer-config",
    '{"backend":"nccl"}',
)
# The first is longer than a block of the prefix cache, so stale keys would show.
PROMPTS = [[*range(90), *range(50)], [7, 8, 9]]
SAMPLING = Sampling(samples=4, max_new_tokens=12, ignore_eos=True)
CLOSE = 0.2


class Served:
    def __init__(self, server, model, scheme, root):
        self.server, self.model, self.scheme, self.root = server, model, scheme, root
        self.settings = {"scheme": scheme, "sampler": "vllm", "vllm_url": server.url, "vllm_timeout": 300}

    def connect(self, model=None, **changes):
        return connected(model or self.model, self.root, **self.settings | changes)

    def gap(self, rollouts, model=None, temperature=1.0):
        """Between the server's log-probs and those of a model of ours that is loaded afresh."""
        policy = qarl.load(model or self.model, self.scheme)
        gaps = [policy.logprobs(each.prompt_ids, each.token_ids, temperature) - each.logprobs for each in rollouts]
        return torch.cat(gaps).abs().mean().item()

    def sample(self):
        """From whatever the server holds now."""
        label, folder = self.server.get("/weight_info")["weight_version"], ModelFolder(self.model)
        return [each for prompt in PROMPTS for each in sample(self.server, folder, prompt, 0, SAMPLING, label)]

    def check_training(self, out):
        run = runs.train(self.model, out, steps=3, lr=0.03, max_new_tokens=12, **self.settings)
        assert all(row["weights/flipped"] > 0 and 0 < row["mismatch/kl"] < 0.05 for row in run.metrics), run.metrics
        rollouts = self.sample()
        new, old = self.gap(rollouts, out), self.gap(rollouts)
        print(f"{self.scheme}: the server is {new:.3f} from the trained model, and {old:.3f} from the first")
        assert new < CLOSE and old > 4 * new


@contextmanager
def started(root, model, scheme, *flags):
    with serving(exported(model, root / "served", scheme=scheme), *flags) as server:
        yield Served(server, model, scheme, root)


def rollouts_of(sampler, sampling=SAMPLING):
    return [each for _, group in sorted(sampler.stream(PROMPTS, sampling)) for each in group]


def break_once(monkeypatch, export, after):
    """The next update holds a tensor that vLLM refuses, in the middle of a fused layer."""
    tensors, calls = export.tensors, itertools.count()

    def broken():
        first = next(calls) == 0
        for name, tensor in tensors():
            yield name, tensor
            if first and name == after:
                yield f"{name}_unknown", tensor.clone()

    monkeypatch.setattr(export, "tensors", broken)


class TestAnUnmendedServer:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tiny_model, tmp_path_factory):
        with started(tmp_path_factory.mktemp("fp8"), tiny_model("llama", **SIZES), "fp8") as served:
            yield served

    @pytest.fixture
    def sampler(self, served):
        sampler = served.connect()
        sampler.load(0)
        return sampler

    def test_its_log_probs_follow_the_trained_weights(self, served, tmp_path):
        served.check_training(tmp_path)

    def test_its_log_probs_are_after_temperature(self, served, sampler):
        rollouts = rollouts_of(sampler, SAMPLING.model_copy(update={"temperature": 2.0}))
        assert 4 * served.gap(rollouts, temperature=2.0) < served.gap(rollouts)

    def test_samples_differ_and_follow_the_seed(self, sampler):
        first, again, other = (
            [tuple(each.token_ids[:2]) for each in rollouts_of(sampler, SAMPLING.model_copy(update={"seed": seed}))]
            for seed in (1, 1, 2)
        )
        assert len(set(first)) == len(first)
        assert first == again != other

    def test_a_response_ends_where_the_builtin_engine_would_end_it(self, served, sampler):
        sampling = Sampling(samples=24, max_new_tokens=40, temperature=2.0, stop=["a", "b"])
        folder, rollouts = ModelFolder(served.model), rollouts_of(sampler, sampling)
        for each in rollouts:
            ended = [
                Detokenizer(folder).has_ended(each.token_ids[: n + 1], sampling) for n in range(len(each.token_ids))
            ]
            assert ended == [False] * (len(ended) - 1) + [each.finished]
            assert each.finished or len(ended) == 40
            assert "a" not in each.text and "b" not in each.text
        kinds = {(each.finished, each.token_ids[-1] in folder.end_tokens) for each in rollouts}
        assert kinds == {(False, False), (True, False), (True, True)}

    def test_a_stale_version_and_another_runs_weights_are_refused(self, served, sampler):
        stale_label = sampler.label
        sampler.load(1)
        served.server.post("/update_weight_version", new_version=stale_label)
        with pytest.raises(StepFailed, match="comes from the weights"):
            rollouts_of(sampler)
        served.connect().load(0)
        with pytest.raises(StepFailed, match="comes from the weights"):
            rollouts_of(sampler)

    def test_an_update_that_fails_half_way_spoils_the_next_but_not_our_retry(
        self, served, sampler, monkeypatch, caplog
    ):
        sender, after = sampler.updater.transfer, "model.layers.0.self_attn.q_proj.weight_scale"
        break_once(monkeypatch, sender.export, after)
        with pytest.raises(QarlError):
            sender.send(after_failure=False)
        with pytest.raises(QarlError, match="weight_loader"):
            sender.send(after_failure=False)
        break_once(monkeypatch, sender.export, after)
        sampler.load(1)
        assert "attempt 1 of 3" in caplog.text and "attempt 2" not in caplog.text
        assert served.gap(rollouts_of(sampler)) < CLOSE

    def test_another_scheme_or_model_is_refused(self, served, tiny_model):
        with pytest.raises(QarlError, match="quantized in another way"):
            served.connect(scheme="w8a8")
        with pytest.raises(QarlError, match="another model"):
            served.connect(tiny_model("qwen2", **SIZES))

    def test_two_ranks_train_on_it(self, served, tmp_path):
        usual = runs.SHORT | {"data": runs.PROBLEMS, "reward": runs.reward("parity"), "prompts_per_step": 3}
        train_on(2, [usual | served.settings | {"model": served.model, "out": tmp_path, "lr": 0.03}])
        assert all(row["tokens/generated"] > 48 and row["mismatch/kl"] < 0.05 for row in runs.metrics(tmp_path))
        rollouts = served.sample()
        assert 4 * served.gap(rollouts, tmp_path) < served.gap(rollouts)

    def test_they_are_refused_also_when_its_config_is_out_of_sight(self, served, tiny_model, monkeypatch):
        monkeypatch.setattr(starting, "_check_config", lambda *_: None)
        with pytest.raises(QarlError, match="quantized in another way"):
            served.connect(scheme="w8a8")
        # Its tensors have the same names and shapes, so the server takes them.
        other = tiny_model("llama", **SIZES, rms_norm_eps=1.0, initializer_range=0.3)
        with pytest.raises(QarlError, match="log-probs differ from ours"):
            served.connect(other).load(0)


class TestVllmsNcclEngines:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tiny_model, tmp_path_factory):
        with started(tmp_path_factory.mktemp("w8a8"), tiny_model("qwen2", **SIZES), "w8a8", *NCCL) as served:
            yield served

    @pytest.fixture(autouse=True)
    def without_cuda(self, monkeypatch):
        from integration.vllm_no_nccl import replace_cuda

        replace_cuda(monkeypatch.setattr)
        monkeypatch.setattr(nccl, "_has_nccl", lambda device: True)
        monkeypatch.setattr(transfer, "write_folder", None)

    def test_its_log_probs_follow_the_trained_weights(self, served, tmp_path):
        served.check_training(tmp_path)

    def test_an_update_that_fails_half_way_is_sent_again(self, served, monkeypatch, caplog):
        with closing(served.connect()) as sampler:
            sampler.load(0)
            server = sampler.updater.transfer.group.server
            sent = server.post

            def post(path, **body):
                if path == "/update_weights":
                    monkeypatch.setattr(server, "post", sent)
                    names = body["update_info"]["names"]
                    names[names.index("model.layers.0.self_attn.v_proj.weight")] += "_unknown"
                return sent(path, **body)

            monkeypatch.setattr(server, "post", post)
            sampler.load(1)
            assert "attempt 1 of 3" in caplog.text and "attempt 2" not in caplog.text
            assert served.gap(rollouts_of(sampler)) < CLOSE

    def test_a_broadcast_that_never_ends_is_left_behind(self, served, monkeypatch, caplog):
        with closing(served.connect(vllm_timeout=20)) as sampler:
            sampler.load(0)
            group = sampler.updater.transfer.group.sender.model_update_group
            broadcast = group.broadcast
            monkeypatch.setattr(group, "broadcast", lambda *a, **k: broadcast(*a, **k) or threading.Event().wait())
            sampler.load(1)
            assert "did not end within --vllm-timeout" in caplog.text and "attempt 2" not in caplog.text
            assert served.gap(rollouts_of(sampler)) < CLOSE


def test_a_mixture_of_experts_follows_the_trained_weights(tiny_model, tmp_path):
    with started(tmp_path, tiny_model("qwen3_moe", **SIZES), "bf16", *MENDED) as served:
        served.check_training(tmp_path / "run")


def test_an_unmended_cpu_server_spoils_w8a8_and_is_refused(tiny_model, tmp_path):
    with started(tmp_path, tiny_model("llama", **SIZES), "w8a8") as served:
        assert served.gap(served.sample()) < CLOSE
        with pytest.raises(QarlError, match="did not take the weights"):
            served.connect().load(0)


@pytest.mark.real_model
@pytest.mark.parametrize(("scheme", "most"), [("bf16", 0.01), ("w8a8", 0.12 if onednn_saturates() else 0.08)])
def test_a_real_model_trains_with_a_bounded_mismatch(tmp_path, scheme, most):
    """Each w8a8 bound is a little above the worst step of experiments/int8_sums.py on such a CPU."""
    with started(
        tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", scheme, *(MENDED if scheme == "w8a8" else ())
    ) as served:
        print(f"{scheme}: before any update the server is {served.gap(served.sample()):.3f} from the model")
        run = runs.train(served.model, tmp_path / "run", max_new_tokens=32, lr=1e-4, **served.settings)
    for row in run.metrics:
        print({name: value for name, value in row.items() if name.startswith(("mismatch/", "tokens/", "weights/"))})
        assert row["weights/flipped"] > 0 and 0 < row["mismatch/kl"] < most
