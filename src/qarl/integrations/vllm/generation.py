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
    ends = frozenset() if sampling.ignore_eos else folder.end_tokens
    special = {folder.special_tokens[stop] for stop in sampling.stop if stop in folder.special_tokens}
    parameters = {
        "n": sampling.samples,
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        # vLLM adds a sample's number to this.
        "seed": int(sampling.stream(index, 0).integers(2**62)),
        "logprobs": 0,
        # Which tokens end a response is for our copy of the model to say.
        "ignore_eos": True,
        "stop_token_ids": sorted(ends | special),
        "stop": sampling.stop,
        "detokenize": bool(sampling.stop),
    }

    detokenizer = Detokenizer(folder)
    prompt_text = detokenizer.prompt_text(prompt)

    def rollout(choice: Any) -> Rollout:
        _check(choice, label)
        tokens = choice["token_ids"]
        logprobs = torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]], dtype=torch.float32)
        text = sampling.text_of(tokens, folder.decode, ends)
        return Rollout(
            prompt,
            tokens,
            logprobs,
            text,
            choice["finish_reason"] == "stop",
            version,
            entropy=math.nan,
            temperature=sampling.temperature,
            max_new_tokens=sampling.max_new_tokens,
            raw_text=detokenizer.raw_text(tokens, sampling),
            prompt_text=prompt_text,
        )

    answer = server.post("/inference/v1/generate", token_ids=prompt, sampling_params=parameters)
    try:
        choices = {choice["index"]: choice for choice in answer["choices"]}
        return [rollout(choices[number]) for number in range(sampling.samples)]
    except (LookupError, TypeError):
        raise ServerError("its answer lacks a response, token ids, log-probs or the version of its weights") from None


def _check(choice: Any, label: str) -> None:
    if (reason := choice["finish_reason"]) not in ("stop", "length"):
        raise ServerError(f"it broke off a response ({reason!s:.40})")
    if (labels := [span["version"] for span in choice["weight_versions"]]) != [label]:
        raise ServerError(
            f"a response comes from the weights {labels!s:.100} and not from {label!r}, so it has been restarted or "
            "another run is using it"
        )
    if choice["token_ids"] != [each["token_id"] for each in choice["logprobs"]["content"]]:
        raise ServerError("its log-probs are not those of its tokens")
