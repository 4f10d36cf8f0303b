"""Every setting of `qarl train`: the loop's own, and each component's."""

import math
import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from qarl.data.loading import DataSettings
from qarl.data.prompts import PromptSettings
from qarl.kernels.settings import DeviceSettings
from qarl.learn.learner_settings import LearnerSettings
from qarl.learn.objective_settings import ObjectiveSettings
from qarl.learn.optimizer_settings import OptimizerSettings
from qarl.quant.settings import QuantSettings
from qarl.rewards.settings import RewardSettings
from qarl.run.settings import RunSettings
from qarl.sample.settings import MOST_RESPONSES, MOST_SAMPLES, EngineSettings, SamplerSettings, SamplingSettings
from qarl.settings import Incidental, Settings, user_path

DEFAULT_STEPS = 100


class LoopSettings(Settings):
    model: str = Field(min_length=1)
    """A hub name, a model folder or a run folder."""
    steps: int | None = Field(None, gt=0)
    """The run's length in steps. 100 unless --epochs is given."""
    epochs: float | None = Field(None, gt=0, le=1e6)
    """The run's length in passes over the training data, rounded up to a whole step."""
    prompts_per_step: int = Field(8, gt=0)
    """Problems in each step."""
    samples_per_prompt: int = Field(8, gt=0, le=MOST_SAMPLES)
    """Responses to each problem. Training needs at least two."""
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
        if isinstance(model, str | os.PathLike) and model and os.path.exists(path := user_path(model)):  # noqa: PTH110
            return str(path.resolve())
        return os.fspath(model) if isinstance(model, os.PathLike) else model


class EvalSettings(Settings):
    eval_every: Annotated[int, Incidental] = Field(0, ge=0)
    """Steps between evaluations. With evaluation data there is always one at step 0 and after the last step."""
    eval_samples: Annotated[int, Incidental] = Field(1, gt=0, le=MOST_SAMPLES)
    """Responses to each evaluation problem."""
    eval_temperature: Annotated[float, Incidental] = Field(0.0, ge=0)
    """The temperature of evaluation. 0 is greedy. With several --eval-samples, the default is 1."""


COMPONENTS: dict[str, type[Settings]] = {
    "The loop": LoopSettings,
    "The run folder": RunSettings,
    "Data": DataSettings,
    "Prompts": PromptSettings,
    "Rewards": RewardSettings,
    "The device": DeviceSettings,
    "Quantization": QuantSettings,
    "Sampling": SamplingSettings,
    "The sampler": SamplerSettings,
    "The rollout engine": EngineSettings,
    "The learner": LearnerSettings,
    "The objective": ObjectiveSettings,
    "The optimizer": OptimizerSettings,
    "Evaluation": EvalSettings,
}


class TrainSettings(
    EvalSettings,
    OptimizerSettings,
    ObjectiveSettings,
    LearnerSettings,
    EngineSettings,
    SamplerSettings,
    SamplingSettings,
    QuantSettings,
    DeviceSettings,
    RewardSettings,
    PromptSettings,
    DataSettings,
    RunSettings,
    LoopSettings,
):
    @model_validator(mode="before")
    @classmethod
    def _has_a_length(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"steps": DEFAULT_STEPS} if values.get("steps") is values.get("epochs") is None else values

    @model_validator(mode="before")
    @classmethod
    def _samples_differ(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.get("eval_samples", 1) in (1, "1") else {"eval_temperature": 1.0} | values

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        responses = self.prompts_per_step * self.samples_per_prompt
        refusals = {
            "give --steps or --epochs, not both.": self.steps and self.epochs,
            "training needs at least two samples per prompt, to compare them. Raise --samples-per-prompt.": (
                self.samples_per_prompt < 2
            ),
            "training needs a --temperature above 0: greedy samples of one prompt are all the same.": (
                self.temperature == 0
            ),
            "--eval-temperature must be 0, or from 0.0001 to 10000.": (
                self.eval_temperature and not 1e-4 <= self.eval_temperature <= 1e4
            ),
            "--eval-temperature 0 is greedy, so several --eval-samples would be the same. Raise it.": (
                self.eval_samples > 1 and self.eval_temperature == 0
            ),
            "training cannot use --top-k or --top-p: the sampler would draw from another distribution than the one "
            "that is trained. Leave them out, or lower --temperature.": self.top_k > 0 or self.top_p < 1,
            f"--updates-per-step is more than the step's {responses} responses. Lower it.": (
                self.updates_per_step > responses
            ),
            f"a step holds at most {MOST_RESPONSES:,} responses. Lower --prompts-per-step.": responses > MOST_RESPONSES,
        }
        for message, applies in refusals.items():
            if applies:
                raise ValueError(message)
        return self

    def total_steps(self, problems: int) -> int:
        return self.steps or math.ceil(round((self.epochs or 0) * problems / self.prompts_per_step, 9)) or 1

    @classmethod
    def fixed(cls) -> set[str]:
        """What a resumed run must keep. The data is compared by content, so its files may move."""
        return {name for name, field in cls.model_fields.items() if Incidental not in field.metadata} - {"data"}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        optional = {name: field for name, field in cls.model_fields.items() if not field.is_required()}
        return {name: field.get_default(call_default_factory=True) for name, field in optional.items()}
