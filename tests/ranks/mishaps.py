"""Run by two ranks. Each check does something to one rank alone, and asserts what both then see."""

import math
import os
import resource
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

sys.path.insert(0, str(Path(__file__).parents[1]))
from training.runs import HELD_OUT, metrics, outcome, reward, train

import qarl
from qarl import QarlError
from qarl.distributed.ranks import launched_ranks
from qarl.export.folder import export
from qarl.kernels.select import select_kernels
from qarl.model import saving
from qarl.model.folder import ModelFolder
from qarl.model.masters import Masters

MODEL, ROOT, SECOND = sys.argv[1], Path(sys.argv[2]), os.environ["RANK"] == "1"


def no_rank_holds_the_whole_model_while_loading_or_saving(out, patch):
    folder, alive, most = ModelFolder(MODEL), [], 0
    read, whole = folder.value, 4 * sum(map(math.prod, folder.config.shapes.values()))

    def watched(name):
        nonlocal most
        value = read(name).float()
        alive.append((StorageWeakRef(value.untyped_storage()), value.nbytes))
        most = max(most, sum(size for storage, size in alive if not storage.expired()))
        return value

    patch.setattr(folder, "value", watched)
    masters = Masters(folder, select_kernels(), RANKS)
    assert most < whole / 4
    assert sum(own.untyped_storage().nbytes() for own in masters.parameters.values()) < 0.6 * whole
    patch.setattr(saving, "_LEAST_SHARD_BYTES", 0)
    saving.save_model(out, folder, masters.value, torch.float32, RANKS)
    RANKS.gather(None)
    assert max(sum(t.nbytes for t in load_file(path).values()) for path in out.glob("*.safetensors")) <= whole / 2
    assert all(torch.equal(ModelFolder(out).value(name), read(name)) for name in folder.config.shapes)


def a_callback_ends_the_run(out, patch):
    assert train(MODEL, out, steps=5, callback=lambda row: SECOND and row["step"] == 2).metrics[-1]["step"] == 2


def a_signal_comes_in_the_last_step(out, patch):
    with pytest.raises(SystemExit):
        train(MODEL, out, callback=lambda row: SECOND and row["step"] == 2 and signal.raise_signal(signal.SIGTERM))
    assert (out / "model/model.safetensors").exists()


def a_reward_fails(out, patch):
    def fragile(completions, fails=SECOND, **_):
        return [index % 2 / (not fails) for index in range(len(completions))]

    [row] = train(MODEL, out, steps=1, reward=fragile).metrics
    assert (row["reward/failures"], row["updates/applied"]) == (4, 1)


def a_loss_of_ones_own_fails_in_a_later_update(out, patch):
    calls = []

    def mine(*arguments):
        calls.append(None)
        if SECOND and len(calls) == 4:
            raise ZeroDivisionError
        return qarl.tbpo_loss(*arguments)

    settings = {"objective": mine, "advantage": lambda rewards: rewards - 0.5, "updates_per_step": 2}
    with pytest.raises(QarlError, match="the objective mine raised ZeroDivisionError"):
        train(MODEL, out, **settings)
    assert (out / "checkpoints/step-000001").exists()
    assert outcome(train(MODEL, out, **settings)) == outcome(train(MODEL, out.with_name("unbroken"), **settings))
    assert all(row["updates/applied"] and row["mismatch/max_abs"] == 0 for row in metrics(out))


def an_advantage_of_ones_own_is_random_and_then_fails(out, patch):
    calls = []

    def mine(rewards):
        calls.append(None)
        return rewards + SECOND / (len(calls) < 2 or not SECOND)

    with pytest.raises(QarlError, match="the advantage mine raised ZeroDivisionError"):
        train(MODEL, out, advantage=mine)
    assert (out / "checkpoints/step-000001").exists()


def a_callback_raises(out, patch):
    with pytest.raises(ZeroDivisionError if SECOND else QarlError):
        train(MODEL, out, callback=lambda row: 1 / (not SECOND) < 0)
    assert (out / "checkpoints/step-000001").exists()


def a_loop_of_ones_own_saves_and_is_refused_different_advantages(out, patch):
    learner = qarl.Learner(MODEL, lr=1e-3)
    rollouts = learner.policy.generate(["Hi"], samples=3, max_new_tokens=4)
    with pytest.raises(QarlError, match="differ in their rollouts or advantages"):
        learner.forward_backward(rollouts, [1.0, 0.0, float(SECOND)])
    learner.forward_backward(rollouts, [1.0, -1.0, 0.5])
    assert learner.optim_step()["weights/flipped"] > 0
    learner.save(out)
    for policy in (qarl.load(out), qarl.Learner(out).policy):
        assert torch.equal(policy.logprobs([1], [2, 3]), learner.policy.logprobs([1], [2, 3]))


def a_gradient_is_not_finite(out, patch):
    buffer = Masters.buffer
    patch.setattr(Masters, "buffer", lambda self, name: buffer(self, name).add_(math.inf if SECOND else 0))
    [row] = train(MODEL, out, steps=1, reward=reward("every_other")).metrics
    assert (row["updates/applied"], row["updates/skipped"]) == (0, 1)


def a_disk_fills_and_then_a_shard_is_damaged(out, patch):
    whole = train(MODEL, out.with_name("whole"), steps=3).path
    train(MODEL, out, steps=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if SECOND else limits[0], limits[1]))
    with pytest.raises(QarlError, match="cannot write"):
        train(MODEL, out, steps=2)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(MODEL, out, steps=2)
    RANKS.on_first(lambda: max(out.glob("checkpoints/step-000002/*.safetensors")).write_bytes(b""))
    train(MODEL, out, steps=3)
    assert outcome(out) == outcome(whole)


def the_ranks_are_given_different_things(out, patch):
    for cause, change in {"--eval-every": {"eval_every": 1}, "evaluation data": {"eval_data": HELD_OUT[1:]}}.items():
        with pytest.raises(QarlError, match=f"differ in their {cause}"):
            train(MODEL, out, **{"eval_data": HELD_OUT} | (change if SECOND else {}))
    value = ModelFolder.value
    patch.setattr(ModelFolder, "value", lambda self, name: value(self, name) + SECOND)
    with pytest.raises(QarlError, match="differ in their copy of the model"):
        train(MODEL, out)


def sharded_adapters_are_exported_whole(out, patch):
    train(MODEL, out, steps=1, lora_rank=3)
    RANKS.on_first(lambda: export(str(out), out.with_name("adapter"), "peft", {}))
    adapter, name = load_file(out.with_name("adapter") / "adapter_model.safetensors"), "model.layers.0.self_attn.q_proj"
    a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    moved = ModelFolder(out).value(f"{name}.weight") - ModelFolder(MODEL).value(f"{name}.weight")
    assert metrics(out)[0]["updates/applied"]
    torch.testing.assert_close(moved, b @ a, rtol=0, atol=0.01 * moved.abs().max().item())


def sharded_masters_are_exported_whole(out, patch):
    train(MODEL, out, steps=1)
    folders = {checkpoint: out.with_name(f"masters-{checkpoint}") for checkpoint in (None, "last")}
    for checkpoint, folder in folders.items():
        RANKS.on_first(partial(export, str(out), folder, "hf", {}, checkpoint=checkpoint))
    final, saved = (load_file(folder / "model.safetensors") for folder in folders.values())
    assert metrics(out)[0]["updates/applied"]
    torch.testing.assert_close(saved, final, rtol=0, atol=0)


with launched_ranks("cpu") as RANKS:
    for check in [value for value in list(globals().values()) if getattr(value, "__module__", "") == "__main__"]:
        with pytest.MonkeyPatch.context() as patch:
            check(ROOT / check.__name__, patch)
print("all handled")
