"""Every setting of `qarl train`: the loop's own, and each component's."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator
from pydantic.fields import FieldInfo

from qarl.data.settings import DataSettings
from qarl.episodes.settings import EpisodeSettings
from qarl.errors import QarlError
from qarl.learn.objectives import make_objective
from qarl.learn.settings import LearnerSettings
from qarl.learn.user_functions import check_choice
from qarl.quant.settings import CacheName
from qarl.rewards.settings import RewardSettings
from qarl.run.settings import RunSettings
from qarl.sample.settings import MOST_RESPONSES, MOST_SAMPLES, SamplerSettings, SamplingSettings
from qarl.settings import Incidental, Settings, flag, user_path
from qarl.user_code import function_text

DEFAULT_STEPS = 100
# The keys of `learn.advantages.ADVANTAGES`, which cannot be imported without torch.
ADVANTAGE_NAMES = ("normalized", "centered", "raw")
# With --objective sft, the first are refused. The second are warned of, as are those of rewards and sampling.
_CONTRADICT_SFT = ("advantage", "sampler", "tools", "environment")
_ONLY_FOR_RL = (
    "answer_column",
    "dynamic_sampling",
    "eval_samples",
    "eval_temperature",
    "resample_rounds",
    "samples_per_prompt",
    "truncated",
    "updates_per_step",
)


class LoopSettings(Settings):
    model: str = Field(min_length=1)
    """A hub name, with @REVISION if you like; a model folder; or a run folder."""
    steps: int | None = Field(None, gt=0)
    """The run's length in steps. 100 unless --epochs is given."""
    epochs: float | None = Field(None, gt=0, le=1e6)
    """The run's length in passes over the training data, rounded up to a whole step."""
    prompts_per_step: int = Field(8, gt=0)
    """Problems in each step."""
    samples_per_prompt: int = Field(8, gt=0, le=MOST_SAMPLES)
    """Responses to each problem. Comparing them needs at least two."""
    updates_per_step: int = Field(1, gt=0)
    """Optimizer updates in each step. The step's responses are split evenly among them."""
    advantage: str | Callable[..., Any] | None = None
    """From a group's rewards to advantages: normalized, centered, raw (the reward itself) or your own as
    FILE.py:FUNCTION. By default the objective's own."""
    truncated: Literal["keep", "zero", "mask"] = "keep"
    """A response that is cut off keeps its reward, gets reward 0, or is left out of its group with advantage 0."""
    dynamic_sampling: bool | None = None
    """Replace groups whose rewards are all equal with new problems. By default only with --objective dapo."""
    resample_rounds: int = Field(3, gt=0, le=100)
    """The most extra batches that dynamic sampling draws in one step."""
    memory_check: Annotated[bool, Incidental] = True
    """Refuse a run whose estimated memory is more than there is."""

    @field_validator("model", mode="before")
    @classmethod
    def _works_from_any_folder(cls, model: Any) -> Any:
        if not isinstance(model, str | os.PathLike):
            return model
        path = user_path(model)
        return str(path.resolve()) if model and os.path.exists(path) else os.fspath(model)  # noqa: PTH110

    @field_validator("advantage")
    @classmethod
    def _is_an_advantage(cls, advantage: Any) -> Any:
        return check_choice(advantage, ADVANTAGE_NAMES)

    @field_serializer("advantage")
    def _as_text(self, advantage: Any) -> str | None:
        return advantage and function_text(advantage)

    @model_validator(mode="before")
    @classmethod
    def _has_a_length(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("steps") is None and values.get("epochs") is None:
            return values | {"steps": DEFAULT_STEPS}
        return values

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        responses = self.prompts_per_step * self.samples_per_prompt
        if self.steps and self.epochs:
            raise ValueError("give --steps or --epochs, not both.")
        if self.updates_per_step > responses:
            raise ValueError(f"--updates-per-step is more than the step's {responses} responses. Lower it.")
        if responses > MOST_RESPONSES:
            raise ValueError(f"a step holds at most {MOST_RESPONSES:,} responses. Lower --prompts-per-step.")
        return self

    @property
    def compares_responses(self) -> bool:
        """Whether a group of equal rewards is known to teach nothing."""
        return self.advantage in (None, "normalized", "centered")

    def total_steps(self, problems: int) -> int:
        if self.steps:
            return self.steps
        steps = (self.epochs or 0) * problems / self.prompts_per_step
        # Round first, so that a float's last bit does not add a step.
        return max(math.ceil(round(steps, 9)), 1)


class EvalSettings(Settings):
    eval_every: Annotated[int, Incidental] = Field(0, ge=0)
    """Steps between evaluations. With evaluation data there is always one at step 0 and after the last step."""
    eval_samples: Annotated[int, Incidental] = Field(1, gt=0, le=MOST_SAMPLES)
    """Responses to each evaluation problem."""
    eval_temperature: Annotated[float, Incidental] = Field(0.0, ge=0)
    """The temperature of evaluation. 0 is greedy. With several --eval-samples, the default is 1."""

    @model_validator(mode="before")
    @classmethod
    def _several_samples_differ(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("eval_samples", 1) in (1, "1"):
            return values
        return {"eval_temperature": 1.0} | values

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        if self.eval_temperature and not 1e-4 <= self.eval_temperature <= 1e4:
            raise ValueError("--eval-temperature must be 0, or from 0.0001 to 10000.")
        if self.eval_samples > 1 and self.eval_temperature == 0:
            raise ValueError("--eval-temperature 0 is greedy, so several --eval-samples would be the same. Raise it.")
        return self


# The headings of `qarl train --help` and docs/settings.md, and the part of `TrainSettings` under each.
_SECTIONS = {
    "The loop": "loop",
    "The run folder": "run",
    "Data": "data",
    "Prompts": "prompts",
    "Rewards": "rewards",
    "Episodes": "episodes",
    "The device": "hardware",
    "Quantization": "quant",
    "The KV cache": "cache",
    "Sampling": "sampling",
    "The sampler": "sampler",
    "The rollout engine": "engine",
    "The learner": "update",
    "The objective": "objective",
    "The optimizer": "optimizer",
    "Evaluation": "evaluation",
}


@dataclass(frozen=True)
class TrainSettings(LearnerSettings):
    """The learner's parts, and these."""

    loop: LoopSettings
    run: RunSettings
    data: DataSettings
    rewards: RewardSettings
    episodes: EpisodeSettings
    sampling: SamplingSettings
    sampler: SamplerSettings
    evaluation: EvalSettings

    def __post_init__(self) -> None:
        make_objective(self.objective)  # It refuses a correction that does not suit the objective.
        if self.is_supervised:
            self._check_sft()
        else:
            self._check_rl()

    @property
    def is_supervised(self) -> bool:
        return self.objective.objective == "sft"

    def unused_by_sft(self) -> list[str]:
        """The flags of RL that are not at their defaults. A recipe for RL has some, and `qarl eval` inherits them."""
        names = [*_ONLY_FOR_RL, *RewardSettings.model_fields, *SamplingSettings.model_fields]
        names += [name for name in self.fields() if name.startswith("tbpo_")]
        values, defaults = self.values(), self.defaults()
        return [flag(name) for name in dict.fromkeys(names) if name != "seed" and values[name] != defaults[name]]

    def _check_sft(self) -> None:
        values, defaults = self.values(), self.defaults()
        for name in _CONTRADICT_SFT:
            if values[name] != defaults[name]:
                raise QarlError(f"{flag(name)} is for RL, and --objective sft samples nothing. Leave one of them out.")

    def _check_rl(self) -> None:
        if self.data.response_column:
            raise QarlError("--response-column is for --objective sft. For RL, name the answers with --answer-column.")
        if self.loop.samples_per_prompt < 2 and self.loop.compares_responses:
            raise QarlError(
                "training needs at least two samples per prompt, to compare them. Raise --samples-per-prompt."
            )
        if self.sampler.sampler == "vllm" and self.cache.kv_cache == "int8":
            raise QarlError("vLLM cannot reproduce qarl's int8 cache. Use --kv-cache bf16, or --sampler builtin.")
        if self.sampler.sampler == "vllm" and self.episodes.user_code:
            raise QarlError("--sampler vllm cannot play episodes. Use --sampler builtin with --tools or --environment.")
        if self.sampler.sampler == "vllm" and self.objective.correction == "score-centering":
            raise QarlError("--correction score-centering needs --sampler builtin. With vLLM, use --correction tis.")
        if self.sampling.temperature == 0:
            raise QarlError("training needs a --temperature above 0: greedy samples of one prompt are all the same.")
        self.sampler.check_temperature(self.sampling.temperature)
        if self.sampling.top_k > 0 or self.sampling.top_p < 1:
            raise QarlError(
                "training cannot use --top-k or --top-p: the sampler would draw from another distribution than the "
                "one that is trained. Leave them out, or lower --temperature."
            )

    @property
    def longest_response(self) -> int:
        """The most tokens that are sampled for one rollout."""
        return self.sampling.max_new_tokens * self.episodes.turn_limit

    @property
    def kv_cache(self) -> CacheName:
        return "bf16" if self.sampler.sampler == "vllm" else super().kv_cache

    @classmethod
    def sections(cls) -> dict[str, dict[str, FieldInfo]]:
        """Every setting, under the first heading whose part has it."""
        parts = cls.parts()
        sections = {}
        listed: set[str] = set()
        for title, part in _SECTIONS.items():
            fields = parts[part].model_fields
            sections[title] = {name: field for name, field in fields.items() if name not in listed}
            listed |= fields.keys()
        return sections

    @classmethod
    def fixed(cls) -> set[str]:
        """What a resumed run must keep. The data is compared by content, so its files may move."""
        names = {name for name, field in cls.fields().items() if Incidental not in field.metadata}
        return names - {"data"}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        defaults = {}
        for name, field in cls.fields().items():
            if not field.is_required():
                defaults[name] = field.get_default(call_default_factory=True)
        return defaults
