"""`qarl.load` and the policy that it returns."""

import shutil

import numpy as np
import pytest
import torch
from tiny import make_tokenizer, parity

import qarl
from qarl.sample.policy_settings import PolicySettings
from qarl.settings import Settings


@pytest.fixture(scope="module")
def policy(tiny_model):
    return qarl.load(tiny_model())


def test_text_messages_and_ids_are_the_same_prompt(policy):
    ids = make_tokenizer().encode("u:Hi\na:")
    forms = ["Hi", [{"role": "user", "content": "Hi"}], ids, tuple(ids), np.array(ids), torch.tensor(ids)]
    rollouts = [policy.generate([form], samples=1, max_new_tokens=4)[0] for form in forms]
    assert all((each.prompt_ids, each.token_ids) == (ids, rollouts[0].token_ids) for each in rollouts)
    assert policy.generate("Hi", samples=1, max_new_tokens=4)[0].token_ids == rollouts[0].token_ids


def test_the_result_is_flat_and_prompt_by_prompt(policy):
    rollouts = policy.generate([[5] * 30, [6], [7] * 9], samples=2, max_new_tokens=3)
    assert [rollout.prompt_ids[0] for rollout in rollouts] == [5, 5, 6, 6, 7, 7]
    assert all(each.logprobs.dtype == torch.float32 and each.logprobs.ndim == 1 for each in rollouts)
    assert policy.generate([]) == []


def test_the_seed_decides_the_samples(policy):
    first, again, other = (policy.generate(["a"], 1, 8, seed=seed)[0].token_ids for seed in (3, 3, 4))
    assert first == again != other


@pytest.mark.parametrize("temperature", [0, 0.6, 1.0])
@pytest.mark.parametrize("tokens", [1, 17])
def test_logprobs_are_the_rollouts_own(policy, temperature, tokens):
    [rollout] = policy.generate([[9]], 1, tokens, temperature)
    assert torch.equal(policy.logprobs([9], torch.tensor(rollout.token_ids), temperature), rollout.logprobs)


def test_an_empty_response_has_no_logprobs(policy):
    assert policy.logprobs([9], []).shape == (0,)


def test_a_sequence_may_fill_the_models_positions(policy):
    [rollout] = policy.generate([[1] * 509], 1, 3, ignore_eos=True)
    assert torch.equal(policy.logprobs(rollout.prompt_ids, rollout.token_ids), rollout.logprobs)


def test_a_model_without_a_chat_template_takes_plain_text(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    assert qarl.load(folder).generate(["Hi"], 1, 1)[0].prompt_ids == make_tokenizer().encode("Hi")


def test_settings_of_prompts_and_quantization_are_keywords(policy, tiny_model):
    other = qarl.load(str(tiny_model()), "w4a8", group_size=16, system_prompt="Be brief")
    assert other.generate(["Hi"], 1, 1)[0].prompt_ids == make_tokenizer().encode("s:Be brief\nu:Hi\na:")
    assert not torch.equal(other.logprobs([1], [2, 3]), policy.logprobs([1], [2, 3]))


def test_every_setting_of_load_is_either_read_or_refused(tiny_model, monkeypatch):
    model, read = tiny_model(), set()

    def watched(settings, name):
        read.add(name)
        return object.__getattribute__(settings, name)

    monkeypatch.setattr(Settings, "__getattribute__", watched)
    qarl.load(model, "w4a8").generate(["Hi"], 1, 1)
    for name in PolicySettings.fields().keys() - read:
        with pytest.raises(qarl.QarlError, match=f"{name}.*Leave it out"):
            qarl.load(model, **{name: PolicySettings.fields()[name].default})


def test_a_run_folder_gives_its_trained_model_and_its_own_settings(tiny_model, tmp_path):
    own = {"scheme": "w4a8", "group_size": 16, "system_prompt": "Be brief"}
    step = {"steps": 1, "lr": 1e-2, "prompts_per_step": 2, "samples_per_prompt": 8, "max_new_tokens": 4}
    run = qarl.train(model=tiny_model(), data="arithmetic", reward=parity, out=tmp_path / "run", **own, **step)

    def sample(model, **settings):
        [rollout] = qarl.load(model, **settings).generate(["Hi"], 1, 4)
        return rollout.logprobs.tolist()

    assert sample(run, scheme="w4a8") == sample(run.path / "model", **own) != sample(tiny_model(), **own)
    assert sample(run, scheme="w4a16") == sample(run.path / "model", scheme="w4a16", system_prompt="Be brief")
    shutil.rmtree(run.path / "model")
    with pytest.raises(qarl.QarlError, match="no model yet"):
        qarl.load(run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": 0}, "samples"),
        ({"samples": 10**9}, "samples"),
        ({"max_new_tokens": 0}, "max-new-tokens"),
        ({"max_new_tokens": 512}, "512 positions"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 1e-30}, "temperature"),
        ({"seed": -1}, "seed"),
        ({"top_p": 0}, "top-p"),
        ({"stop": ""}, "stop"),
        ({"prompts": None}, "Give a list"),
        ({"prompts": {"input_ids": [[1]]}}, "Give a list"),
        ({"prompts": [1, 2]}, "a list of their own"),
        ({"prompts": [{"role": "user", "content": "Hi"}]}, "a list of their own"),
        ({"prompts": [[]]}, "no tokens"),
        ({"prompts": [None]}, "token ids"),
        ({"prompts": [[1.5]]}, "token ids"),
        ({"prompts": [[269]]}, "0 to 268"),
        ({"prompts": [[-1]]}, "0 to 268"),
        ({"prompts": [[{"role": "user"}]]}, "content"),
    ],
)
def test_generate_names_a_bad_argument(policy, arguments, message):
    with pytest.raises(qarl.QarlError, match=message):
        policy.generate(**{"prompts": [[1]]} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [1]), "no tokens"),
        (("Hi", [1]), "token ids"),
        (([1], [-100]), "0 to 268"),
        (([1], [2, 269]), "0 to 268"),
        (([1], [1] * 512), "512 positions"),
        (([1], [1], -1.0), "temperature"),
    ],
)
def test_logprobs_names_a_bad_argument(policy, arguments, message):
    with pytest.raises(qarl.QarlError, match=message):
        policy.logprobs(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "int8"}, "w8a8"),
        ({"group_sise": 32}, "Did you mean group_size"),
        ({"scheme": "w4a16", "group_size": 64}, "--group-size 32"),
        ({"model": None}, "hub name or a folder"),
        ({"model": torch.nn.Identity()}, "hub name or a folder"),
    ],
)
def test_load_names_a_bad_argument(tiny_model, arguments, message):
    with pytest.raises(qarl.QarlError, match=message):
        qarl.load(**{"model": tiny_model()} | arguments)
