"""vLLM in bf16 as a second peer for rollouts, where it is installed. This has never been run."""

import os
import time

from benchmarks.card.shapes import RandomFolder, Sizes, random_prompts

_ARCHITECTURES = {"qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}


class Vllm:
    name = "vLLM"

    def decoder(self, folder: RandomFolder, sizes: Sizes) -> "Decoder":
        return Decoder(folder, sizes)


class Decoder:
    def __init__(self, folder: RandomFolder, sizes: Sizes) -> None:
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="WARNING")
        import vllm

        self._vllm = vllm
        self._sizes = sizes
        self._folder = folder
        self._engine = vllm.LLM(
            str(folder.path),
            hf_overrides={"architectures": [_ARCHITECTURES[folder.config.model_type]]},
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            enable_prefix_caching=True,
            max_num_seqs=max(sizes.batches),
        )

    def seconds(self, batch: int, context: int) -> float:
        """What `timed_steps` more tokens add to a call whose prompts are cached."""
        steps = self._sizes.timed_steps
        cache = self._engine.llm_engine.vllm_config.cache_config
        if batch * (context + steps) > cache.num_gpu_blocks * cache.block_size:
            raise MemoryError("the cache cannot hold the whole batch")
        prompts = random_prompts(batch, context - steps // 2, self._folder.config.vocab_size)
        self._generate(prompts, 1)
        return self._generate(prompts, 1 + steps) - self._generate(prompts, 1)

    def _generate(self, prompts: list[list[int]], new_tokens: int) -> float:
        sampling = self._vllm.SamplingParams(max_tokens=new_tokens, ignore_eos=True, logprobs=0, detokenize=False)
        start = time.perf_counter()
        self._engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return time.perf_counter() - start
