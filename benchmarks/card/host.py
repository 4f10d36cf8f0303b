"""The host's time for one replayed decode step, with the model stubbed out. It needs no GPU.

python -m benchmarks.card.host
"""

import time
from unittest import mock

import torch

from qarl.kernels.protocol import Scores, Step
from qarl.sample.engine import Engine, Request
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings

CONTEXT = 4096
GROUP_SIZE = 8
STEPS = 128
REPEATS = 3


def record(step: Step) -> Step:
    """A replay that costs nothing."""
    scores = step()
    return lambda: scores


def draw_zeros(logits: torch.Tensor, temperature: float, uniforms: torch.Tensor) -> Scores:
    return Scores(uniforms.long(), uniforms.float(), uniforms.float())


def stub_model() -> mock.Mock:
    model = mock.Mock()
    model.kernels.device = torch.device("cpu")
    model.kernels.free_memory = lambda: None
    model.kernels.recorder = lambda: record
    model.kernels.sample = draw_zeros
    model.config.is_recurrent = False
    model.config.bytes_per_page = lambda cache_format: 2**14
    model.kv_cache = "bf16"
    model.forward = lambda batch, caches, rows: rows
    model.logits = lambda hidden: hidden
    return model


def milliseconds_per_step(batch: int) -> float:
    engine = Engine(stub_model(), None, EngineSettings(rollout_batch=batch, prefill_tokens=batch * CONTEXT))
    sampling = Sampling(max_new_tokens=2 * STEPS)
    for index in range(batch):
        prompt_ids = [index // GROUP_SIZE] * CONTEXT
        engine.submit(Request(prompt_ids, sampling, sample_index=index))
    engine.step()  # The prefill.

    start = time.process_time()
    for _ in range(STEPS):
        engine.step()
    return 1000 * (time.process_time() - start) / STEPS


if __name__ == "__main__":
    torch.set_num_threads(1)
    for batch in (1, 64, 256):
        best = min(milliseconds_per_step(batch) for _ in range(REPEATS))
        print(f"batch {batch}, context {CONTEXT}: {best:.2f} ms a step")
