"""The plug-in inside the real verl, with the settings that docs/migrating.md gives. `make test-verl` runs this.

The plug-in is never imported here: verl must find it.
"""

import functools
import importlib.util
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qarl

if not importlib.util.find_spec("verl"):
    pytest.skip("verl is not installed; `make test-verl` runs these", allow_module_level=True)

import hydra
import numpy as np
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl import DataProto
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers.utils.losses import ppo_loss

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
USUAL, CUSTOM = (block.split() for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
ACTOR, CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"
RESPONSES, TOKENS = 48, 12


@functools.cache
def configure(*overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [f"{ACTOR}.ppo_micro_batch_size_per_gpu=4", *overrides])


def actor_loss(config):
    """As verl's worker builds it."""
    return functools.partial(ppo_loss, config=omega_conf_to_dataclass(config.actor_rollout_ref.actor))


class Update:
    """Responses on both sides of the band and of the cap, with gaps in their masks, as a tool's output leaves."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)

        def noise(per_response, per_token):
            draw = functools.partial(torch.randn, generator=generator)
            return per_response * draw(RESPONSES, 1) + per_token * draw(RESPONSES, TOKENS)

        self.mask = (torch.arange(TOKENS) <= torch.arange(RESPONSES)[:, None] % TOKENS).long()
        self.mask[5::6, [0, 3]] = 0
        self.old = -3 - noise(0, 1).abs()
        self.rollout = self.old + noise(0.6, 0.5)
        self.now = (self.old + noise(1.5e-3, 1e-3)).requires_grad_()
        self.rewards = noise(1, 1) * self.mask
        self.advantages = self.estimated("grpo")

    def estimated(self, estimator):
        groups = np.arange(RESPONSES) // 4
        return get_adv_estimator_fn(estimator)(self.rewards, self.mask, index=groups)[0]

    def batch(self, config, rows=slice(None), ranks=1):
        """A micro-batch, weighted by verl's trainer, and the model's output for it. Each prompt has one token."""
        tensors = {"old_log_probs": self.old, "rollout_log_probs": self.rollout, "advantages": self.advantages}
        whole = DataProto.from_dict(tensors | {"response_mask": self.mask})
        data = compute_rollout_correction_and_add_to_batch(whole, config.algorithm.rollout_correction)[0].batch[rows]
        ones = torch.ones(len(data), 1 + TOKENS, dtype=torch.long)
        data = TensorDict({**data, "prompts": ones[:, :1], "responses": ones[:, 1:], "attention_mask": ones}, len(data))
        assign_non_tensor(data, dp_size=ranks, batch_num_tokens=int(self.mask.sum()), global_batch_size=RESPONSES)
        return {"model_output": {"log_probs": torch.nn.functional.pad(self.now[rows], (0, 1)).flatten()}, "data": data}

    def in_verl(self, *overrides):
        config = configure(*USUAL, *overrides)
        loss, metrics = actor_loss(config)(**self.batch(config))
        return loss, {name: metric.aggregate() for name, metric in metrics.items()}

    def in_qarl(self, rows=slice(None), **keywords):
        advantages = self.advantages.sum(1) / self.mask.sum(1).clamp(min=1)
        tensors = (self.now, self.old, self.rollout, advantages, self.mask)
        return qarl.tbpo_loss(*(tensor[rows] for tensor in tensors), **keywords)

    def assert_same(self, loss, expected):
        got, wanted = (torch.autograd.grad(each, self.now)[0] for each in (loss, expected))
        assert wanted.any()
        torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=0)


@pytest.fixture
def update():
    return Update()


@pytest.fixture
def warnings(caplog):
    sys.modules["qarl.verl_plugin"]._warn_once.cache_clear()
    return lambda: [record.message for record in caplog.records if record.name.startswith("qarl")]


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
def test_the_documented_settings_give_tbpo(update, warnings, estimator):
    assert configure(*USUAL).actor_rollout_ref.rollout.calculate_log_probs
    update.advantages = update.estimated(estimator)
    (loss, metrics), (expected, ours) = update.in_verl(), update.in_qarl()
    update.assert_same(loss, expected)
    assert 0.2 < metrics["actor/tbpo_dropped"] == pytest.approx(ours["band/dropped"]) != 1
    assert metrics["actor/tbpo_weight"] == pytest.approx(ours["correction/mean"])
    assert warnings() == []


@pytest.mark.parametrize("setting", CUSTOM[1:])
def test_each_bound_can_be_set_from_verls_config(update, setting):
    name, value = setting.partition(".tbpo_")[2].split("=")
    expected, _ = update.in_qarl(**{name: value if name == "beyond_cap" else float(value)})
    assert abs(expected - update.in_qarl()[0]) > 1e-5
    update.assert_same(update.in_verl(CUSTOM[0], setting)[0], expected)


@pytest.mark.parametrize(("setting", "cause"), [("tbpo_cap=0.5", "tbpo-cap cannot be"), ("tbpo_cup=2", "tbpo_cup")])
def test_a_bad_bound_is_refused_with_the_config(setting, cause):
    with pytest.raises(hydra.errors.InstantiationException, match=cause):
        actor_loss(configure(*USUAL, CUSTOM[0], f"+{ACTOR}.policy_loss.{setting}"))


def test_uneven_micro_batches_on_two_ranks_add_up_to_the_update(update):
    config = configure(*USUAL)
    ranks = [[slice(0, 1), slice(1, 24)], [slice(24, 31), slice(31, 40), slice(40, 48)]]
    sums = [sum(actor_loss(config)(**update.batch(config, rows, ranks=2))[0] for rows in rank) for rank in ranks]
    update.assert_same(sum(sums) / 2, update.in_qarl()[0])


def test_an_empty_row_adds_nothing_but_counts(update):
    update.mask[:6] = 0
    update.assert_same(update.in_verl()[0], update.in_qarl()[0] * (RESPONSES - 6) / RESPONSES)
    config = configure(*USUAL)
    loss, _ = actor_loss(config)(**update.batch(config, slice(0, 6)))
    assert loss == 0
    assert not torch.autograd.grad(loss, update.now)[0].any()


def test_a_mean_over_tokens_weights_responses_by_length_and_warns(update, warnings):
    lengths = update.mask.sum(1)
    expected = sum(update.in_qarl(slice(row, row + 1))[0] * lengths[row] for row in range(RESPONSES)) / lengths.sum()
    update.assert_same(update.in_verl(f"{ACTOR}.loss_agg_mode=token-mean")[0], expected)
    [warning] = warnings()
    assert "loss_agg_mode=seq-mean-token-mean" in warning


def test_without_weights_the_weight_is_one_and_it_warns_once(update, warnings):
    for _ in range(2):
        update.assert_same(update.in_verl(f"{CORRECTION}.rollout_is=null")[0], update.in_qarl(cap=1)[0])
    [warning] = warnings()
    assert "weight is 1" in warning


@pytest.mark.parametrize("setting", ["rollout_is_threshold=2.0", "rollout_is=sequence"])
def test_weights_that_are_not_the_tokens_ratios_are_noticed(update, warnings, setting):
    assert abs(update.in_verl(f"{CORRECTION}.{setting}")[0] - update.in_qarl()[0]) > 1e-3
    [warning] = warnings()
    assert "rollout_is=token and rollout_is_threshold=inf" in warning


def test_a_sampler_that_equals_the_learner_draws_no_warning(update, warnings):
    update.rollout = update.old
    assert update.in_verl()[1]["actor/tbpo_weight"] == pytest.approx(1)
    assert warnings() == []


def test_weights_that_verl_has_zeroed_are_refused(update):
    with pytest.raises(qarl.QarlError, match="weights are 0"):
        update.in_verl(f"{CORRECTION}.rollout_is_threshold='0.5_2.0'")


def test_advantages_that_differ_within_a_response_are_refused(update):
    gae = get_adv_estimator_fn("gae")
    update.advantages = gae(update.rewards, torch.zeros_like(update.rewards), update.mask, gamma=1.0, lam=1.0)[0]
    with pytest.raises(qarl.QarlError, match="adv_estimator=grpo"):
        update.in_verl()


WORKER = """
import pickle, sys
loss, batch = pickle.load(sys.stdin.buffer)
print(loss(**batch)[0].item(), *(name for name in sys.modules if name.startswith("qarl.")))
"""


def test_a_fresh_worker_finds_the_loss_and_loads_only_the_objective(update):
    config = configure(*USUAL)
    update.now = update.now.detach()
    job = pickle.dumps((actor_loss(config), update.batch(config)))
    output = subprocess.run([sys.executable, "-c", WORKER], input=job, stdout=subprocess.PIPE, check=True).stdout
    loss, *modules = output.decode().splitlines()[-1].replace("qarl.", "").split()
    assert float(loss) == pytest.approx(update.in_qarl()[0].item(), abs=1e-6)
    assert set(modules) == {
        "verl_plugin",
        "errors",
        "settings",
        "learn",
        "learn.objectives",
        "learn.losses",
        "learn.user_functions",
        "user_code",
    }


def test_verl_has_every_key_in_the_table_of_names():
    cells = re.findall(r"^\|.*\|(.*)\|$", PAGE, re.MULTILINE)
    keys = re.findall(r"\w+\.[\w.]+", " ".join(cells))
    assert len(keys) > 25
    for key in keys:
        whole = re.sub(r"^(?=(actor|rollout|model)\.)", "actor_rollout_ref.", key)
        assert OmegaConf.select(configure(), whole, default="absent") != "absent", key
