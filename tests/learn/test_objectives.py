import math
import subprocess
import sys
from dataclasses import fields, replace

import pytest
import torch

from qarl.errors import QarlError
from qarl.learn.losses import Responses, compute_losses, learns_from, tbpo_loss
from qarl.learn.objectives import CORRECTIONS, OBJECTIVES, ObjectiveSettings, make_objective

BASELINES = [name for name in OBJECTIVES if name not in ("tbpo", "sft")]
ARMS = [
    {"objective": "tbpo"},
    {"objective": "tbpo", "tbpo_beyond_cap": "drop"},
    {"objective": "tbpo", "tbpo_eps_high": 0.1, "tbpo_delta_low": 0.05, "tbpo_delta_high": 0.2, "tbpo_cap": 1.1},
    *({"objective": "tbpo", f"tbpo_{bound}": "inf"} for bound in ["eps_high", "delta_low", "delta_high", "cap"]),
    *({"objective": name, "correction": correction} for name in BASELINES for correction in CORRECTIONS),
    *({"objective": name, "kl_coef": 0.3} for name in ["tbpo", *BASELINES]),
]
every_arm = pytest.mark.parametrize("arm", ARMS, ids=lambda arm: ",".join(map(str, arm.values())))
MAX_NEW_TOKENS = 64


def objective_of(**settings):
    return make_objective(ObjectiveSettings.parse(settings))


def random_responses(lengths=(2, 3, 6, 1) * 15, seed=0):
    """Ratios and weights on several scales, so that every bound has responses on both of its sides."""
    generator = torch.Generator().manual_seed(seed)
    count, width = len(lengths), max(lengths)

    def noise(*scales):
        chosen = torch.tensor(scales)[torch.randint(len(scales), (count, 1), generator=generator)]
        return chosen * torch.randn(count, width, dtype=torch.float64, generator=generator)

    old = noise(1.0) - 8
    advantages = noise(0.0, 1.0, 1.0, 1.0, 2.0, 2.0)[:, 0]
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return Responses(old + noise(5e-4, 0.3, 1.5), old, old + noise(0.1, 1.5), advantages, mask, old + noise(0.5))


def one_response(advantage, log_ratios, log_gaps=0.0, log_reference_ratios=0.0):
    log_ratios = torch.tensor([log_ratios], dtype=torch.float64)
    old = torch.full_like(log_ratios, -30.0)
    now = old + log_ratios
    rollout, reference = old - torch.tensor(log_gaps), now + torch.tensor(log_reference_ratios)
    return Responses(now, old, rollout, torch.tensor([advantage]), torch.ones_like(old, dtype=torch.bool), reference)


def rows(responses, index):
    tensors = {name: value[index] for name, value in vars(responses).items() if torch.is_tensor(value)}
    return replace(responses, **tensors)


def loss_and_gradient(objective, responses, normalizer=None):
    logprobs = responses.logprobs.clone().requires_grad_()
    normalizer = normalizer or objective.normalizer(responses.mask.sum(-1).tolist(), MAX_NEW_TOKENS)
    loss = compute_losses(objective, replace(responses, logprobs=logprobs)).loss.sum() / normalizer
    return loss.item(), torch.autograd.grad(loss, logprobs)[0]


def written_out(settings, responses):
    """The loss and its gradient from the formulas, token by token in Python floats, differentiated on paper."""
    name, lengths = settings.objective, responses.mask.sum(-1).tolist()
    total, gradient = 0.0, torch.zeros_like(responses.logprobs)
    for i, length in enumerate(lengths):
        now, old, mu, reference = (
            tensor[i, :length].tolist()
            for tensor in (
                responses.logprobs,
                responses.old_logprobs,
                responses.rollout_logprobs,
                responses.reference_logprobs,
            )
        )
        a = responses.advantages[i].item()
        a = max(a, 0) if name == "positive-only" else a
        divisors = {"dapo": sum(lengths), "cispo": sum(lengths), "dr-grpo": len(lengths) * MAX_NEW_TOKENS}
        divisor = divisors.get(name, len(lengths) * length)
        product = math.exp(sum(old) - sum(mu))
        for t in range(length):
            r = math.exp((sum(now) - sum(old)) / length if name in ("tbpo", "gspo") else now[t] - old[t])
            rho = product if settings.correction.startswith("seq") else math.exp(old[t] - mu[t])
            w = {"non": 1, "tis": min(rho, 2), "mis": rho * (0.5 <= rho <= 2)}[
                settings.correction.removeprefix("seq-")[:3]
            ]
            if name == "tbpo":
                mean = product ** (1 / length)
                w = min(max(mean, 1 / settings.tbpo_cap), settings.tbpo_cap)
                w = 0 if settings.tbpo_beyond_cap == "drop" and w != mean else w
                if a >= 0:
                    term = -a * min(r, 1 + settings.tbpo_eps_high)
                else:
                    term = -a * min(max(r, 1 - settings.tbpo_delta_low), 1 + settings.tbpo_delta_high)
            else:
                low, high = {"dapo": (0.8, 1.28), "gspo": (0.9997, 1.0004)}.get(name, (0.8, 1.2))
                term = -min(r * a, min(max(r, low), high) * a)
                term = min(term, -3 * a) if name == "dual-clip" and a < 0 else term
            slope = -a * r if term == -a * r else 0
            if name == "cispo":
                term, slope = -min(r, 1.2) * a * now[t], -min(r, 1.2) * a
            d = reference[t] - now[t]
            total += (w * term + settings.kl_coef * (math.exp(d) - d - 1)) / divisor
            gradient[i, t] = (w * slope + settings.kl_coef * (1 - math.exp(d))) / divisor
    return total, gradient


@every_arm
def test_loss_and_gradient_match_the_written_out_formula(arm):
    responses = random_responses()
    loss, gradient = loss_and_gradient(objective_of(**arm), responses)
    expected_loss, expected_gradient = written_out(ObjectiveSettings.parse(arm), responses)
    assert loss == pytest.approx(expected_loss, rel=1e-10)
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-10, atol=1e-14)


def test_the_random_responses_tell_every_arm_apart():
    losses = {round(loss_and_gradient(objective_of(**arm), random_responses())[0], 12) for arm in ARMS}
    assert len(losses) == len(ARMS)


@pytest.mark.parametrize(
    ("advantage", "log_ratio", "log_gap", "expected", "has_gradient"),
    [
        (1.0, 0.0002, 0.0, -1.00020002, True),
        (1.0, 0.01, 0.0, -1.0004, False),
        (1.0, -0.5, 0.0, -0.60653066, True),
        (-1.0, 0.0005, 0.0, 1.00050013, True),
        (-1.0, 3.0, 0.0, 1.0007, False),
        (-1.0, -0.01, 0.0, 0.9997, False),
        (2.0, 0.0, 1.0, -4.0, True),
    ],
)
def test_tbpo_gives_the_worked_values(advantage, log_ratio, log_gap, expected, has_gradient):
    r = one_response(advantage, [log_ratio], log_gap)
    loss, metrics = tbpo_loss(r.logprobs.requires_grad_(), r.old_logprobs, r.rollout_logprobs, r.advantages, r.mask)
    loss.backward()
    assert loss.item() == pytest.approx(expected, abs=1e-8)
    assert r.logprobs.grad.item() == pytest.approx(expected if has_gradient else 0, abs=1e-8)
    assert metrics == {"band/dropped": float(not has_gradient), "correction/mean": pytest.approx(2 if log_gap else 1)}


@pytest.mark.parametrize(
    ("arm", "advantage", "expected"),
    [
        ({"objective": "grpo"}, 1.0, -(1.2 + 0.5) / 2),
        ({"objective": "grpo"}, -1.0, (4 + 0.8) / 2),
        ({"objective": "dual-clip"}, -1.0, (3 + 0.8) / 2),
        ({"objective": "dapo"}, 1.0, -(1.28 + 0.5) / 2),
        ({"objective": "dr-grpo"}, 1.0, -(1.2 + 0.5) / MAX_NEW_TOKENS),
        ({"objective": "gspo"}, 1.0, -1.0004),
        ({"objective": "gspo"}, -1.0, math.sqrt(2)),
        ({"objective": "cispo"}, 1.0, (1.2 * (30 - math.log(4)) + 0.5 * (30 + math.log(2))) / 2),
        ({"objective": "positive-only"}, -1.0, 0),
        ({"objective": "grpo", "correction": "tis"}, -1.0, (2 * 4 + 0.6 * 0.8) / 2),
        ({"objective": "grpo", "correction": "mis"}, -1.0, 0.6 * 0.8 / 2),
        ({"objective": "grpo", "correction": "seq-tis"}, -1.0, 1.8 * (4 + 0.8) / 2),
        ({"objective": "grpo", "correction": "seq-mis"}, -1.0, 1.8 * (4 + 0.8) / 2),
        ({"objective": "grpo", "kl_coef": 0.1}, 0.0, 0.1 * (math.e - 2) / 2),
    ],
)
def test_baselines_give_worked_values_for_ratios_4_and_a_half_and_weights_3_and_three_fifths(arm, advantage, expected):
    responses = one_response(advantage, [math.log(4), math.log(0.5)], [math.log(3), math.log(0.6)], [1.0, 0.0])
    assert loss_and_gradient(objective_of(**arm), responses)[0] == pytest.approx(expected, rel=1e-6)


def test_an_error_token_gives_grpo_a_gradient_that_grows_with_its_ratio_and_tbpo_none():
    for log_ratio in (3.0, 8.0, 16.0):
        responses = one_response(-1.0, [0.0] * 99 + [log_ratio])
        assert loss_and_gradient(objective_of(objective="grpo"), responses)[1].max() == pytest.approx(
            math.exp(log_ratio) / 100
        )
        assert loss_and_gradient(objective_of(), responses)[1].count_nonzero() == 0
        assert loss_and_gradient(objective_of(tbpo_delta_high="inf"), responses)[1].count_nonzero() == 100


@every_arm
def test_micro_batches_of_the_responses_that_teach_add_up_to_the_whole(arm):
    lengths = [2, 3, 50, 60] * 3
    objective, responses = objective_of(**arm), random_responses(lengths)
    responses.advantages[0] = 0
    whole_loss, whole_gradient = loss_and_gradient(objective, responses)
    for size in (1, 5):
        loss, gradient = 0.0, torch.zeros_like(whole_gradient)
        for index in learns_from(objective, responses.advantages).nonzero()[:, 0].split(size):
            part, gradient[index] = loss_and_gradient(
                objective, rows(responses, index), objective.normalizer(lengths, MAX_NEW_TOKENS)
            )
            loss += part
        assert loss == pytest.approx(whole_loss, rel=1e-12)
        torch.testing.assert_close(gradient, whole_gradient, rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", ["tbpo", "gspo", "grpo"])
def test_a_short_and_a_long_response_weigh_the_same(name):
    responses = random_responses([2, 200])
    old = responses.old_logprobs
    on_policy = replace(responses, logprobs=old, rollout_logprobs=old, advantages=torch.ones(2))
    assert loss_and_gradient(objective_of(objective=name), on_policy)[1].sum(-1).tolist() == pytest.approx([-0.5, -0.5])


@every_arm
def test_has_gradient_marks_exactly_the_responses_with_one(arm):
    objective, responses = objective_of(**arm), random_responses()
    assert torch.equal(
        compute_losses(objective, responses).has_gradient, loss_and_gradient(objective, responses)[1].any(-1)
    )


@pytest.mark.parametrize(
    ("name", "advantage", "log_ratios", "outside_band"),
    [
        ("grpo", 1.0, [0.5, 0.0, -0.5], False),
        ("grpo", -1.0, [-0.5, -0.5], True),
        ("grpo", 0.0, [0.5, 0.5], False),
        ("tbpo", 1.0, [0.5, 0.0, -0.4], True),
        ("tbpo", -1.0, [0.5, -0.5], False),
        ("cispo", 1.0, [0.5, 0.5], False),
    ],
)
def test_a_response_is_outside_the_band_when_it_silences_every_token(name, advantage, log_ratios, outside_band):
    assert (
        compute_losses(objective_of(objective=name), one_response(advantage, log_ratios)).outside_band.item()
        == outside_band
    )


@every_arm
@pytest.mark.parametrize("junk", [math.nan, -math.inf])
def test_values_outside_the_mask_change_nothing(arm, junk):
    objective, clean = objective_of(**arm), random_responses()
    names = [field.name for field in fields(Responses) if field.name.endswith("logprobs")]
    dirty = replace(clean, **{name: getattr(clean, name).where(clean.mask, junk) for name in names})
    (loss, gradient), (clean_loss, clean_gradient) = (loss_and_gradient(objective, r) for r in (dirty, clean))
    assert loss == clean_loss
    assert torch.equal(gradient, clean_gradient)


@every_arm
def test_huge_log_ratios_leave_the_loss_and_the_gradient_norm_finite_in_fp32(arm):
    extremes = torch.tensor([0.0, -100.0, -1e4, -math.inf])
    table = torch.cartesian_prod(extremes, extremes, extremes, extremes, torch.tensor([-1.0, 0.0, 1.0]))
    now, old, mu, reference = (column[:, None].expand(-1, 2) for column in table.T[:4])
    responses = Responses(now, old, mu, table[:, 4], torch.ones_like(now), reference)
    loss, gradient = loss_and_gradient(objective_of(**arm), responses)
    assert gradient.square().sum().isfinite()
    assert math.isfinite(loss)


def test_the_band_resolves_steps_finer_than_bf16():
    old = torch.full((2, 64), -1.0, dtype=torch.bfloat16)
    now = old.clone()
    now[0, :6] += 2**-8  # a mean of 3.7e-4, just inside
    now[1, :7] += 2**-8  # 4.3e-4, just outside
    loss, metrics = tbpo_loss(now, old, old, torch.ones(2), torch.ones(2, 64))
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(-(math.exp(6 / 64 / 256) + 1.0004) / 2)
    assert metrics["band/dropped"] == 0.5


def test_tbpo_loss_is_the_trainers_objective_with_the_same_bounds():
    r = random_responses()
    bounds = {"eps_high": 0.1, "delta_low": 0.2, "delta_high": math.inf, "cap": 1.5, "beyond_cap": "drop"}
    loss, _ = tbpo_loss(r.logprobs, r.old_logprobs, r.rollout_logprobs, r.advantages, r.mask.long(), **bounds)
    settings = ObjectiveSettings.parse({f"tbpo_{name}": value for name, value in bounds.items()})
    assert loss.item() == pytest.approx(written_out(settings, r)[0])


def test_tbpo_loss_does_not_differentiate_the_old_policy_even_when_it_is_the_same_tensor():
    logprobs = torch.full((1, 4), -1.0, requires_grad=True)
    tbpo_loss(logprobs, logprobs, logprobs, torch.ones(1), torch.ones(1, 4))[0].backward()
    assert logprobs.grad.tolist() == [[-0.25] * 4]


def test_tbpo_loss_does_not_count_a_row_with_no_token():
    logprobs, advantages = torch.zeros(2, 3), torch.tensor([1.0, math.nan])
    loss, metrics = tbpo_loss(logprobs, logprobs, logprobs, advantages, torch.tensor([[1, 1, 0], [0, 0, 0]]))
    assert (loss.item(), metrics) == (-1, {"band/dropped": 0, "correction/mean": 1})
    assert tbpo_loss(logprobs, logprobs, logprobs, advantages, torch.zeros(2, 3))[0].item() == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"advantages": torch.ones(2, 1)}, "one value per response"),
        ({"mask": torch.ones(2, 1)}, "one shape"),
        ({"cap": 0.5}, "cap at least 1"),
        ({"eps_high": math.nan}, "at least 0"),
        ({"beyond_cap": "mask"}, "'clamp' or 'drop'"),
    ],
)
def test_tbpo_loss_refuses_bad_arguments(change, message):
    logprobs = torch.zeros(2, 3)
    with pytest.raises(QarlError, match=message):
        tbpo_loss(logprobs, logprobs, logprobs, **{"advantages": torch.ones(2), "mask": torch.ones(2, 3), **change})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"correction": "tis"}, "--correction tis is for the baselines"),
        ({"tbpo_eps_high": "nan"}, "--tbpo-eps-high"),
        ({"tbpo_delta_low": "-1e-4"}, "--tbpo-delta-low"),
        ({"tbpo_cap": "0.5"}, "--tbpo-cap"),
        ({"kl_coef": "inf"}, "--kl-coef"),
    ],
)
def test_impossible_settings_are_refused_by_name(settings, message):
    with pytest.raises(QarlError, match=message):
        objective_of(**settings)


def test_only_dr_grpo_leaves_out_the_std_and_only_dapo_resamples():
    objectives = {name: objective_of(objective=name) for name in ["tbpo", *BASELINES]}
    assert [name for name, objective in objectives.items() if objective.advantage != "normalized"] == ["dr-grpo"]
    assert [name for name, objective in objectives.items() if objective.dynamic_sampling] == ["dapo"]


def test_the_settings_load_without_torch():
    code = "import sys, qarl.training.api; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
