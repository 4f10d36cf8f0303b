import math

import pytest
import torch
from safetensors.torch import load, save

from qarl.errors import QarlError
from qarl.learn.optimizer import Optimizer
from qarl.learn.optimizer_settings import OptimizerSettings

SHAPES = {"embedding": (37, 12), "matrix": (20, 12), "experts": (3, 12, 20), "norm": (12,)}
both_optimizers = pytest.mark.parametrize("kind", ["adamw", "muon"])


def make(**settings):
    generator = torch.Generator().manual_seed(0)
    parameters = {name: torch.nn.Parameter(torch.randn(shape, generator=generator)) for name, shape in SHAPES.items()}
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    return parameters, Optimizer(parameters, {"matrix", "experts"}, OptimizerSettings.parse({"lr": 0.01, **settings}))


def accumulate(parameters, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters.values():
        parameter.grad.add_(torch.randn(parameter.shape, generator=generator), alpha=scale)


def snapshot(parameters, optimizer):
    return save({**parameters, **optimizer.state_tensors()})


def test_adamw_matches_torchs_plain_one_with_clipping_warm_up_and_no_decay_of_norms():
    ours, optimizer = make(weight_decay=0.5, warmup_steps=2)
    theirs, _ = make()
    decayed = [theirs[name] for name in ("embedding", "matrix", "experts")]
    oracle = torch.optim.AdamW(
        [{"params": decayed, "weight_decay": 0.5}, {"params": [theirs["norm"]], "weight_decay": 0}]
    )
    for step, (scale, lr) in enumerate([(1.0, 0.005), (0.001, 0.01), (30.0, 0.01)], 1):
        accumulate(ours, step, scale)
        accumulate(theirs, step, scale)
        for group in oracle.param_groups:
            group["lr"] = lr
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        oracle.step()
        oracle.zero_grad(set_to_none=False)
        assert optimizer.step(lr) == pytest.approx(norm.item())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_muon_takes_the_named_matrices_at_adamws_scale_and_leaves_adamw_the_rest():
    (start, _), (with_muon, muon), (with_adamw, adamw) = make(), make(optimizer="muon"), make()
    for parameters, optimizer in [(with_muon, muon), (with_adamw, adamw)]:
        accumulate(parameters, 1)
        optimizer.step(0.01)
    for name in ("embedding", "norm"):
        assert torch.equal(with_muon[name], with_adamw[name])
    for name in ("matrix", "experts"):
        assert (with_muon[name] - start[name]).square().mean().sqrt().item() == pytest.approx(0.2 * 0.01, rel=0.15)
        assert muon.state_tensors()[f"{name}.momentum"].dtype == torch.bfloat16


@both_optimizers
def test_clipping_equals_a_gradient_scaled_beforehand(kind):
    (clipped, clipping), (scaled, plain) = make(optimizer=kind), make(optimizer=kind, max_grad_norm="inf")
    for step, scale in enumerate([100.0, 0.001], 1):
        accumulate(clipped, step, scale)
        accumulate(scaled, step, scale / max(clipping.step(0.01), 1))
        plain.step(0.01)
    torch.testing.assert_close(clipped, scaled, rtol=0, atol=2e-5)


@both_optimizers
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
def test_a_gradient_with_no_finite_norm_is_skipped_and_cleared(kind, name, poison):
    parameters, optimizer = make(optimizer=kind, weight_decay=0.1)
    accumulate(parameters, 1)
    optimizer.step(0.01)
    before = snapshot(parameters, optimizer)
    accumulate(parameters, 2)
    parameters[name].grad.view(-1)[-1] = poison
    assert not math.isfinite(optimizer.step(0.01))
    assert snapshot(parameters, optimizer) == before
    assert not any(parameter.grad.any() for parameter in parameters.values())


@both_optimizers
def test_gradient_buffers_are_zeroed_in_place(kind):
    parameters, optimizer = make(optimizer=kind)
    buffers = [parameter.grad for parameter in parameters.values()]
    accumulate(parameters, 1)
    optimizer.step(0.01)
    for parameter, buffer in zip(parameters.values(), buffers, strict=True):
        assert parameter.grad is buffer
        assert not buffer.any()


@both_optimizers
def test_a_checkpoint_copied_into_a_new_optimizer_resumes_in_every_bit(kind):
    def run(parameters, optimizer, steps):
        for step in steps:
            accumulate(parameters, step)
            optimizer.step(0.01)
        return snapshot(parameters, optimizer)

    settings = {"optimizer": kind, "warmup_steps": 1, "decay_steps": 4, "weight_decay": 0.1}
    checkpoint = load(run(*make(**settings), [1, 2]))
    parameters, optimizer = make(**settings)
    for name, tensor in {**parameters, **optimizer.state_tensors()}.items():
        tensor.detach().copy_(checkpoint[name])
    assert run(parameters, optimizer, [3, 4]) == run(*make(**settings), [1, 2, 3, 4])


def test_the_norm_of_a_large_gradient_is_accurate():
    table = torch.zeros(8192, 576)
    table.grad = torch.randn(table.shape, generator=torch.Generator().manual_seed(0))
    expected = table.grad.double().norm().item()
    assert Optimizer({"table": table}, set(), OptimizerSettings()).step(0.01) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"decay_steps": 3}, [1, 0.75, 0.25, 0, 0]),
        (
            {"warmup_steps": 2, "decay_steps": 4, "decay_shape": "linear", "min_lr": 0.2},
            [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2],
        ),
    ],
)
def test_the_schedule_gives_worked_values(settings, expected):
    schedule = OptimizerSettings.parse({"lr": 1, **settings})
    assert [schedule.lr_at(step + 1) for step in range(len(expected))] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "value"), [("lr", "nan"), ("lr", "-1"), ("min_lr", "1"), ("max_grad_norm", "0"), ("max_grad_norm", "nan")]
)
def test_impossible_settings_are_refused_by_name(name, value):
    with pytest.raises(QarlError, match="--" + name.replace("_", "-")):
        OptimizerSettings.parse({name: value})
