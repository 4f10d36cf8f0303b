"""A training loop with no model, shaped like the real one. Each step depends on every step before it."""

import json
from pathlib import Path

from qarl.run.folder import RunFolder
from qarl.run.settings import RunSettings
from qarl.run.signals import deferred_stop

DEFAULTS = {"lr": 0.5, "seed": 0, "system_prompt": None}


def open_run(out, defaults=DEFAULTS, **values):
    own = {name: values.pop(name) for name in list(values) if name in RunSettings.model_fields}
    settings = RunSettings.parse({"out": out, "save_every": 2, **own})
    config = {**settings.model_dump(), "steps": 6, **defaults, **values}
    return RunFolder.open(settings, config, {*defaults, "steps", "epochs"}, defaults)


def fresh_tensors():
    import torch

    return {
        "model.weight": torch.nn.Parameter(torch.zeros(8, 5)),
        "optimizer.moment": torch.zeros(5, 8, dtype=torch.bfloat16).T,
        "optimizer.count": torch.tensor(0),
    }


def rollout(step, **values):
    row = {"step": step, "group": 0, "prompt": "1 + 1", "answer": "2", "response": f"response {step}", "reward": 1.0}
    return {**row, "advantage": 0.0, "finished": True, "tokens": 3, "errors": [], **values}


def train(out, steps=6, scores=None, during=lambda step: None, **values):
    from safetensors.torch import save_file

    with open_run(out, steps=steps, **values) as run, deferred_stop() as stop:
        tensors = fresh_tensors()
        weight, moment, count = (tensor.detach() for tensor in tensors.values())
        state = run.restore(tensors) or {"total": 0.1}
        for step in range(run.step + 1, steps + 1):
            during(step)
            count += 1
            moment += count * state["total"]
            weight += moment / 3
            state = {"total": state["total"] * 1.1 + step}
            run.record(step, {"reward/mean": weight.mean().item()}, [rollout(step)])
            score = (scores or {}).get(step)
            if run.save_is_due(step, score) or stop.signal or step == steps:
                run.save(step, tensors, state, score)
            if stop.signal:
                return
        run.publish_model(lambda folder: save_file({"weight": weight}, folder / "model.safetensors"))


def fail_at(failing):
    def during(step):
        if step == failing:
            raise MemoryError

    return during


def contents(folder, *patterns):
    paths = [path for pattern in patterns or ["**/*"] for path in Path(folder).glob(pattern)]
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def outcome(out):
    """All that must not depend on interruptions."""
    return contents(out, "metrics.jsonl", "rollouts/*", "model/*")


def logged_steps(out):
    return [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").iterdir())
