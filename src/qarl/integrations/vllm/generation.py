"""One prompt's rollouts: token ids go out, and token ids and log-probs come back."""

import math
from typing import Any

import torch

from qarl.integrations.vllm.server import Server, ServerError
from qarl.model.folder import ModelFolder
from qarl.records import Rollout
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.sampling import Sampling


def sample(
    server: Server, folder: ModelFolder, prompt: list[int], index: int, sampling: Sampling, label: str, version: int = 0
) -> list[Rollout]:
    """`index` is the prompt's place in its call. Every token must come from the weights that have `label`."""
    detokenizer = Detokenizer(folder)
    parameters = _sampling_params(sampling, index, detokenizer.stop_tokens(sampling))
    answer = server.post("/inference/v1/generate", token_ids=prompt, sampling_params=parameters)

    def to_rollout(choice: Any) -> Rollout:
        _check(choice, label)
        token_ids = choice["token_ids"]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        return Rollout(
            prompt_ids=prompt,
            token_ids=token_ids,
            logprobs=torch.tensor(logprobs, dtype=torch.float32),
            text=detokenizer.text(token_ids, sampling),
            finished=choice["finish_reason"] == "stop",
            version=version,
            entropy=math.nan,
            temperature=sampling.temperature,
            max_new_tokens=sampling.max_new_tokens,
            raw_text=detokenizer.raw_text(token_ids, sampling),
            prompt_text=detokenizer.prompt_text(prompt),
        )

    try:
        choices = {choice["index"]: choice for choice in answer["choices"]}
        return [to_rollout(choices[number]) for number in range(sampling.samples)]
    except (LookupError, TypeError):
        raise ServerError("its answer lacks a response, token ids, log-probs or the version of its weights") from None


def _sampling_params(sampling: Sampling, prompt_index: int, stop_tokens: set[int]) -> dict[str, Any]:
    return {
        "n": sampling.samples,
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        # vLLM adds a sample's number to this.
        "seed": int(sampling.rng(prompt_index, 0).integers(2**62)),
        # The log-prob of the sampled token, and of no other.
        "logprobs": 0,
        # Our copy of the model says which tokens end a response, and not the server's.
        "ignore_eos": True,
        "stop_token_ids": sorted(stop_tokens),
        "stop": sampling.stop,
        "detokenize": bool(sampling.stop),
    }


def _check(choice: Any, label: str) -> None:
    reason = choice["finish_reason"]
    if reason not in ("stop", "length"):
        raise ServerError(f"it broke off a response ({reason!s:.40})")
    labels = [span["version"] for span in choice["weight_versions"]]
    if labels != [label]:
        raise ServerError(
            f"a response comes from the weights {labels!s:.100} and not from {label!r}, so it has been restarted or "
            "another run is using it"
        )
    scored_ids = [token["token_id"] for token in choice["logprobs"]["content"]]
    if scored_ids != choice["token_ids"]:
        raise ServerError("its log-probs are not those of its tokens")
