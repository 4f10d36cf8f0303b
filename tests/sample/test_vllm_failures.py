"""What `--sampler vllm` sends, and what it does when its server fails."""

import math
import shlex
import shutil
import socket

import pytest
import tiny
from backends import same_bits
from ranks.launch import finish, torchrun
from safetensors.torch import load_file
from sample.vllm_standin import connected, exported, serving
from training import runs

import qarl
from qarl.cli import main
from qarl.errors import QarlError, StepFailed
from qarl.export.live import LiveExport
from qarl.sample.sampling import Sampling
from qarl.training.settings import TrainSettings

RELOAD, GENERATE = "reload_weights", "/inference/v1/generate"
PROMPTS, SAMPLING = [[1, 2, 3], [4, 5]], Sampling(samples=2, max_new_tokens=3)


def assert_same(tensors, folder):
    expected = load_file(folder / "model.safetensors")
    assert tensors.keys() == expected.keys()
    assert all(same_bits(tensors[name], expected[name]) for name in expected)


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    return exported(tiny_model(), tmp_path_factory.mktemp("served"))


@pytest.fixture
def server(served, tiny_model):
    with serving(served, qarl.load(tiny_model())) as standin:
        yield standin


@pytest.fixture
def connect(tiny_model, tmp_path, server):
    return lambda model=None, **changes: connected(
        model or tiny_model(), tmp_path, **{"vllm_url": server.url} | changes
    )


def sample(sampler, prompts=PROMPTS, sampling=SAMPLING):
    groups = dict(sampler.stream(prompts, sampling))
    return [[rollout.token_ids for rollout in groups[index]] for index in range(len(prompts))]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"scheme": "bf16"}),
        ("llama", {"scheme": "w4a16", "head_scheme": "w8a8", "unquantized": "layers.0.self_attn"}),
        ("qwen2", {"scheme": "fp8"}),
        ("qwen3", {"scheme": "w4a8"}),
        ("qwen3_moe", {"scheme": "w4a16", "unquantized": "layers.1"}),
        ("granitemoe", {"scheme": "w8a8", "unquantized": "layers.1"}),
    ],
)
def test_a_live_model_gives_its_export_without_quantizing(tiny_model, tmp_path, monkeypatch, family, settings):
    out = exported(tiny_model(family), tmp_path, **settings)
    model = qarl.load(tiny_model(family), **settings)._model()
    monkeypatch.setattr(model.kernels, "quantize", None)
    assert_same({name: tensor.cpu() for name, tensor in LiveExport(lambda: model.weights).tensors()}, out)


def test_a_run_sends_each_steps_codes_and_resumes_on_another_server(tiny_model, served, server, tmp_path):
    out = tmp_path / "run"
    runs.train(tiny_model(), out, sampler="vllm", vllm_url=server.url)
    assert len(server.reloads) == 3
    assert_same(server.reloads[0], served)
    assert_same(server.reloads[2], trained := exported(out, tmp_path / "trained"))
    assert not same_bits(*(each["model.layers.0.mlp.up_proj.weight"] for each in server.reloads[1:]))
    assert all(row["entropy"] is None and row["mismatch/max_abs"] > 0 for row in runs.metrics(out))
    assert not list(out.glob("vllm*"))
    with serving(served, qarl.load(out)) as other:
        runs.train(tiny_model(), out, sampler="vllm", vllm_url=other.url, vllm_timeout=99, steps=3)
    assert_same(other.reloads[0], trained)


def test_a_prompts_seed_depends_on_its_step_and_place_and_not_on_its_rank(connect):
    sampler = connect()
    sampler.load(0)
    whole = sample(sampler)
    assert whole[0] != whole[1]
    assert sample(sampler, PROMPTS[1:], SAMPLING.model_copy(update={"first_prompt": 1})) == whole[1:]
    assert sample(sampler, PROMPTS, SAMPLING.model_copy(update={"step": 1})) != whole
    assert sample(sampler, []) == []


def test_a_rollout_has_the_last_loaded_version_its_settings_and_its_texts(connect):
    sampler, tokenizer = connect(), tiny.make_tokenizer()
    sampler.load(3)
    sampler.load(7)
    prompt = tokenizer.encode("a<|endoftext|>b")
    [(_, [rollout])] = sampler.stream([prompt], Sampling(max_new_tokens=3, temperature=0.5))
    assert (rollout.version, rollout.temperature, rollout.max_new_tokens) == (7, 0.5, 3)
    assert rollout.prompt_text == "a<|endoftext|>b"
    assert rollout.raw_text == tokenizer.decode(rollout.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("fault", [500, "drop", "hang"])
def test_a_failed_update_is_sent_again_in_full_after_an_empty_one(connect, server, served, fault):
    sampler = connect(vllm_timeout=1 if fault == "hang" else 60)
    server.faults[RELOAD] = [fault]
    sampler.load(0)
    assert [bool(each) for each in server.reloads] == [False, True]
    assert_same(server.reloads[1], served)
    assert len(sample(sampler)) == 2


def test_an_update_that_keeps_failing_stops_the_run_and_the_next_process_knows(connect, server, tmp_path):
    server.faults[RELOAD] = [500] * 3
    with pytest.raises(QarlError, match="did not take the weights: /collective_rpc answered 500: Broken"):
        connect().load(0)
    assert not list(tmp_path.iterdir())
    connect().load(0)
    assert [bool(each) for each in server.reloads] == [False, True]


def test_a_later_updates_failure_waits_for_the_next_rollout(connect, server):
    sampler = connect()
    sampler.load(0)
    server.faults["/pause"] = ["drop"] * 3
    sampler.load(1)
    with pytest.raises(StepFailed, match="did not take the weights"):
        sample(sampler)
    assert len(server.requests) == 1, "the probe alone"


@pytest.mark.parametrize("cause", ["stale", "restarted", "another run", "changed half-way"])
def test_a_rollout_of_other_weights_is_refused(connect, server, cause):
    sampler = connect()
    sampler.load(4)
    if cause == "stale":
        stale_label = server.label
        sampler.load(5)
        server.label = stale_label
    elif cause == "restarted":
        server.label = "default"
    elif cause == "another run":
        connect().load(4)
    elif cause == "changed half-way":
        server.change_choice = lambda choice: (
            choice | {"weight_versions": [*choice["weight_versions"], {"version": ""}]}
        )
    with pytest.raises(StepFailed, match="comes from the weights"):
        sample(sampler)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"finish_reason": "abort"}, "broke off"),
        ({"weight_versions": None}, "lacks"),
        ({"logprobs": None}, "lacks"),
        ({"token_ids": [1]}, "not those of its tokens"),
    ],
)
def test_an_incomplete_response_is_refused(connect, server, change, message):
    sampler = connect()
    sampler.load(0)
    server.change_choice = lambda choice: choice | change
    with pytest.raises(StepFailed, match=message):
        sample(sampler)


@pytest.mark.parametrize(("fault", "message"), [("hang", "--vllm-timeout"), ("drop", "no answer"), (503, "503")])
def test_a_server_that_fails_while_sampling_ends_the_step(connect, server, fault, message):
    sampler = connect()
    sampler.load(0)
    sampler.server.timeout = 0.2 if fault == "hang" else 60
    server.faults[GENERATE] = [fault]
    with pytest.raises(StepFailed, match=message):
        sample(sampler)


@pytest.mark.slow
def test_a_failure_that_one_rank_meets_stops_both(tiny_model, server, tmp_path):
    server.faults[GENERATE] = [None, 503]
    settings = runs.SHORT | {"model": tiny_model(), "data": "arithmetic", "out": tmp_path, "vllm_url": server.url}
    code, _, errors = finish(torchrun(2, "-m", "qarl", "train", *runs.flags(sampler="vllm", **settings)))
    assert code != 0
    assert "answered 503" in errors and "lost contact" not in errors


def test_a_server_with_too_little_room_is_not_left_to_cut_responses_short(connect, server):
    server.model["max_model_len"] = 5
    sampler = connect()
    sampler.load(0)
    with pytest.raises(StepFailed, match="6 tokens, above its --max-model-len"):
        sample(sampler)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("config", {"num_hidden_layers": 3}, "another model, with layers 3 and not 2"),
        ("config", {"rope_parameters": {"rope_type": "default", "rope_theta": 9.0}}, "another model, with rope"),
        ("config", {"model_type": "gpt2"}, "another model, of type gpt2"),
        ("config", {"quantization_config": None}, "quantized in another way"),
        ("model", {"quantization": None, "model": "out/of/sight"}, "quantized in another way"),
        ("model", {"layers": "W8A8Fp8", "model": "out/of/sight"}, "quantized in another way"),
        ("model", {"logprobs_mode": "raw_logprobs"}, "after temperature"),
        ("model", {"dtype": "torch.float16"}, "not in bfloat16"),
        ("faults", {"/server_info": [404]}, "/server_info answered 404"),
        ("faults", {"/version": [200]}, "does not describe itself"),
    ],
)
def test_a_server_that_was_started_wrongly_is_refused_untouched(
    connect, server, served, tmp_path, part, change, message
):
    if part == "config":
        tiny.edit_json(shutil.copytree(served, tmp_path / "other") / "config.json", **change)
        server.model["model"] = str(tmp_path / "other")
    else:
        getattr(server, part).update(change)
    with pytest.raises(QarlError, match=f"(?s){message}.*qarl export .*VLLM_SERVER_DEV_MODE=1 vllm serve"):
        connect()
    assert server.label == "default"


def test_a_server_that_would_take_longropes_long_factors_is_refused(connect, server, tiny_model, tmp_path):
    server.model |= {"model": str(exported(tiny_model("phi3"), tmp_path / "served")), "max_model_len": 513}
    with pytest.raises(QarlError, match=r"(?s)long factors.*vllm serve .*--max-model-len 512"):
        connect(tiny_model("phi3"))
    server.model["max_model_len"] = 512
    assert connect(tiny_model("phi3")).positions == 512


def test_a_recurrent_model_is_refused_before_the_server_is_asked(connect, server, tiny_model):
    server.faults["/version"] = [500]
    with pytest.raises(QarlError, match="recurrent layers"):
        connect(tiny_model("qwen3_5_text"), calibration="none")
    assert server.faults["/version"] == [500]


@pytest.mark.parametrize("error", [0.7, 1.5, math.nan])
def test_a_server_that_misreads_the_weights_is_refused(connect, server, error):
    server.error = error
    with pytest.raises(QarlError, match=r"(?s)log-probs differ from ours.*qarl export"):
        connect().load(0)


def test_a_server_with_the_gap_of_other_int8_kernels_is_accepted(connect, server):
    server.error = 0.35
    sampler = connect()
    sampler.load(0)
    assert sample(sampler)


def test_w4a8_is_refused(connect):
    with pytest.raises(QarlError, match="Use w4a16"):
        connect(scheme="w4a8")


def test_the_refusals_export_command_makes_a_model_that_is_accepted(connect, tiny_model, server, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model("granitemoe"), tmp_path / "a model")
    settings = {"scheme": "w4a16", "group_size": 16, "unquantized": ["layers.*.o_proj", "layers.1"]}
    with pytest.raises(QarlError, match="quantized in another way") as refusal:
        connect(model, **settings)
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(str(refusal.value).splitlines()[1])[1:]) == 0
    with serving(tmp_path / "served", qarl.load(model, **settings)) as mended:
        connect(model, vllm_url=mended.url, **settings).load(0)
    assert_same(mended.reloads[0], tmp_path / "served")


def test_no_server_gives_the_commands_that_start_one(connect):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        port = unheard.getsockname()[1]
        with pytest.raises(QarlError, match=f"(?s)no answer.*vllm serve .* --host 127.0.0.1 --port {port} "):
            connect(vllm_url=f"http://127.0.0.1:{port}/")


def test_a_server_that_wants_nccl_is_refused_on_a_cpu(connect, server):
    server.transfer = {"backend": "nccl"}
    with pytest.raises(QarlError, match="without --weight-transfer-config"):
        connect()


def test_another_version_gets_a_warning(connect, server, caplog):
    server.version = "0.99.0"
    connect()
    assert "0.99.0" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "vllm"}, "Give --vllm-url"),
        ({"vllm_url": "http://server:1"}, "applies only to --sampler vllm"),
        ({"sampler": "vllm", "vllm_url": "server:8000"}, "a scheme, a host and a port"),
        ({"sampler": "vllm", "vllm_url": "http://server:8000/v1"}, "no path"),
        ({"sampler": "vllm", "vllm_url": "http://server:80000"}, "a scheme, a host and a port"),
        ({"sampler": "vllm", "vllm_url": "http://[:::]:8000"}, "vllm-url"),
        ({"sampler": "vllm", "vllm_url": "http://server:1", "temperature": 0.009}, "from 0.01 to 2"),
        ({"sampler": "vllm", "vllm_url": "http://server:1", "temperature": 2.1}, "from 0.01 to 2"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(QarlError, match=message):
        TrainSettings.parse({"model": "any", "data": "arithmetic"} | settings)


@pytest.mark.slow
def test_a_run_whose_server_fails_saves_its_last_step(tiny_model, server, tmp_path):
    server.faults[RELOAD] = [None, 500, 500, 500]
    with pytest.raises(StepFailed):
        runs.train(tiny_model(), tmp_path, sampler="vllm", vllm_url=server.url)
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-000001"]
