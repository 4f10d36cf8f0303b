"""qarl's side of `card.sh bench`: the real engine and the real learner, on random weights."""

from dataclasses import dataclass

from torch import Tensor

from benchmarks import gpu_launches
from benchmarks.card import device
from benchmarks.card.cases import Result
from benchmarks.card.shapes import Model, RandomFolder, Sizes, fill_cache, random_prompts
from qarl.kernels.select import select_kernels
from qarl.learn.learner import Learner
from qarl.learn.saved import Start
from qarl.model.families import read_config
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import CacheName, QuantSettings
from qarl.records import pages_for
from qarl.sample.engine import Engine, Request
from qarl.sample.generate import generate
from qarl.sample.replay import bucket
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings


@dataclass(frozen=True)
class Ours:
    scheme: str
    kv_cache: CacheName = "bf16"

    @property
    def name(self) -> str:
        return self.scheme if self.kv_cache == "bf16" else f"{self.scheme}+{self.kv_cache}"

    def decoder(self, folder: RandomFolder, sizes: Sizes) -> "Decoder":
        plan = make_plan(folder.config, QuantSettings(scheme=self.scheme))
        weights = Weights.quantize(folder.config, plan, select_kernels(), folder)
        return Decoder(_Prefilled(weights, kv_cache=self.kv_cache), sizes)

    def trainer(self, folder: RandomFolder, sizes: Sizes) -> "Trainer":
        # Calibration needs a tokenizer.
        settings = {"calibration": "none", "kv_cache": self.kv_cache, "micro_batch_tokens": sizes.forward_tokens}
        return Trainer(Learner(Start(folder), self.scheme, **settings), sizes)

    def compile(self, model: Model, sizes: Sizes, capability: int) -> Result:
        """Fill Triton's cache on disk ahead of the cases that are timed. This does not use the card."""
        arguments = (capability, read_config(sizes.config(model, num_layers=1)), self.scheme, self.kv_cache)
        launches = []
        for batch in sizes.batches:
            for context in sizes.contexts:
                launches += gpu_launches.decode_step(*arguments, bucket(batch), context)
        launches += gpu_launches.update(*arguments, sizes.group_size, sizes.contexts[0])
        return {"binaries": len({launch.compile(capability).hash for launch in launches if launch.again})}


class _Prefilled(Transformer):
    def new_caches(self, num_pages: int, num_states: int = 0) -> list[Tensor]:
        return [fill_cache(layer.mixer.new_cache(num_pages), layer.mixer.heads) for layer in self.layers]


@dataclass
class Decoder:
    model: Transformer
    sizes: Sizes

    def seconds(self, batch: int, context: int) -> float:
        """The time of `timed_steps` decode steps around `context`. No two sequences share a page."""
        untimed_steps = 1 + self.sizes.warm_up_steps
        sampling = Sampling(max_new_tokens=untimed_steps + self.sizes.timed_steps)
        prompt_length = context - untimed_steps - self.sizes.timed_steps // 2
        # The scheduler admits a response only while each running one has a page to spare.
        num_pages = batch * (pages_for(prompt_length) + pages_for(sampling.max_new_tokens) + 1)
        engine = Engine(self.model, None, EngineSettings(rollout_batch=batch), num_pages)
        if len(engine.scheduler.free_pages) < num_pages:
            raise MemoryError("the cache cannot hold the whole batch")

        for index, prompt_ids in enumerate(random_prompts(batch, prompt_length, self.model.config.vocab_size)):
            engine.submit(Request(prompt_ids, sampling, prompt_index=index))
        # Random keys and values stand for each prompt, up to its last token.
        for prompt in engine.scheduler.prompts.values():
            prompt.num_cached = prompt_length - 1
        for _ in range(untimed_steps):
            engine.step()

        finished = []
        start = device.now()
        for _ in range(self.sizes.timed_steps):
            finished += engine.step()
        seconds = device.now() - start
        assert len(finished) == batch, "not every sequence was in every step"
        assert all(rollout.logprobs.isfinite().all() for _, rollout in finished), "a log-prob is not finite"
        return seconds


@dataclass
class Trainer:
    learner: Learner
    sizes: Sizes

    def step(self, prompts: list[list[int]], new_tokens: int, advantages: Tensor) -> Result:
        sampling = Sampling(samples=self.sizes.group_size, max_new_tokens=new_tokens)
        settings = EngineSettings(prefill_tokens=self.sizes.forward_tokens)
        start = device.now()
        rollouts = generate(self.learner.state.sampler_model(), None, settings, prompts, sampling)
        sampled = device.now()
        metrics = self.learner.forward_backward(rollouts, advantages)
        metrics |= self.learner.optim_step()
        updated = device.now()
        assert metrics["mismatch/max_abs"] == 0, f"the mismatch is {metrics['mismatch/max_abs']}"
        assert metrics["updates/applied"] == 1, "the gradient is not finite"
        return {
            "rollout_seconds": sampled - start,
            "update_seconds": updated - sampled,
            "mismatch": metrics["mismatch/max_abs"],
        }
