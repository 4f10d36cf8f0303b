"""What the CPU's and the GPU's backward of the gated DeltaNet share.

Neither keeps a state for each token. With `G` for the gradient of the state `S`, four scans give all gradients:

1. The forward again, which keeps each token's update, and a checkpoint of `S` every `CHECKPOINT_TOKENS` rows.
2. `G` backward in time, which gives the gradients of the values, of beta and of the decay.
3. `S` again, from the updates, which gives the gradient of the queries and one term of the keys'.
4. `G` again, from the values' gradients, which gives the other term.

The first two sum over the key's channels and the others over the value's, so each splits a state along the other axis.

The gradient of a token's log-decay is `sum(G * S)` before the token. It is that sum after the token, plus
`grad_output . output - grad_value . value`. Rounding errors would pile up in it, so each checkpoint sets it anew.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qarl.kernels.delta import CHECKPOINT_TOKENS, DeltaWeights

# Below this log-decay, its true gradient is smaller than the rounding error of the sum above, and is taken as zero.
_LEAST_LOG_DECAY = -14.0


class Runs(NamedTuple):
    """A batch's segments, in runs that one worker scans in turn.

    Each run of responses leaves the sum of their first `G`, and a prompt starts from the sum of those in order. So no
    sum depends on timing, and many short responses do not take a state each.
    """

    table: Tensor
    """int32 [runs, 4]: the start and the stop of a run's segments, and of the runs whose sums it starts from."""
    num_of_responses: int
    """The runs of responses come first. After them, each prompt is a run."""
    followers: Tensor
    """int32 [segments]: how many responses follow each prompt, and 0 for a response."""


@functools.lru_cache(maxsize=1)
def split_into_runs(groups: tuple[tuple[int, ...], ...], device: torch.device) -> Runs:
    """All layers use the same runs."""
    of_responses: list[tuple[int, ...]] = []
    of_prompts = []
    followers: list[int] = []
    for _, *lengths in groups:
        prompt = len(followers)
        followers += [len(lengths)] + [0] * len(lengths)
        first_run = len(of_responses)
        start = prompt + 1
        num_tokens = 0
        for stop, length in enumerate(lengths, start + 1):
            num_tokens += length
            if num_tokens >= CHECKPOINT_TOKENS or stop == len(followers):
                of_responses.append((start, stop, 0, 0))
                start, num_tokens = stop, 0
        of_prompts.append((prompt, prompt + 1, first_run, len(of_responses)))
    table = torch.tensor(of_responses + of_prompts, dtype=torch.int32, device=device)
    return Runs(table, len(of_responses), torch.tensor(followers, dtype=torch.int32, device=device))


@torch.enable_grad()
def gate_gradients(grad_logs: Tensor, gates: Tensor, weights: DeltaWeights) -> tuple[Tensor, ...]:
    """The gradients of `gates`, `a_log` and `dt_bias`, from those of the logarithms of beta and of the decay."""
    leaves = [each.detach().requires_grad_() for each in (gates, weights.a_log, weights.dt_bias)]
    gates, a_log, dt_bias = leaves
    b, a = gates.chunk(2, dim=1)
    log_decay = -a_log.exp() * F.softplus(a + dt_bias)
    logs = torch.cat([F.logsigmoid(b), log_decay.clamp(min=_LEAST_LOG_DECAY)], dim=1)
    return torch.autograd.grad(logs, leaves, grad_logs)
