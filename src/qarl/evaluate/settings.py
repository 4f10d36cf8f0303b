"""The settings of `qarl eval`, and which of them a run folder supplies."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from qarl.data.settings import DataSettings
from qarl.episodes.settings import EpisodeSettings, without_default_reward
from qarl.errors import QarlError
from qarl.rewards.settings import GRADERS, RewardSettings
from qarl.run.identity import stored_settings
from qarl.sample.policy_settings import PolicySettings, inherited
from qarl.sample.settings import MOST_SAMPLES, SamplingSettings
from qarl.settings import flag, only, user_path


class EvalSamplingSettings(SamplingSettings):
    samples_per_prompt: int = Field(1, gt=0, le=MOST_SAMPLES)
    """Responses to each problem. pass@k needs at least k."""
    temperature: float = Field(0.0, ge=0, le=1e4)
    """0 is greedy. With several samples, --top-k or --top-p, it is 1 unless given."""
    max_problems: int | None = Field(None, gt=0)
    """Use only the first problems of each set."""

    @property
    def needs_sampling(self) -> bool:
        return self.samples_per_prompt > 1 or self.top_k > 0 or self.top_p < 1


@dataclass(frozen=True)
class EvalSetSettings(PolicySettings):
    data: DataSettings
    rewards: RewardSettings
    episodes: EpisodeSettings
    sampling: EvalSamplingSettings


def resolve(model: str, given: dict[str, Any]) -> EvalSetSettings:
    """`given` are flags. For a run folder, the rest are those of the run's own evaluation."""
    run = stored_settings(user_path(model))
    from_run = EvalSetSettings.fields().keys() - {"temperature", "samples_per_prompt", "overlong_tokens"}
    if "reward" in given:
        from_run -= {"reward_weights"}
    if "environment" in given and not run.get("environment"):
        from_run -= {"reward", "reward_weights"}
    if given.keys() & {"prompt_column", "answer_column"}:
        # A run's columns may be those of its training data alone. Columns that are named here must exist.
        from_run -= {"data", "prompt_column", "answer_column"}
    defaults = {}
    if run.get("eval_temperature") and "temperature" not in given:
        defaults = {"temperature": run["eval_temperature"], "samples_per_prompt": run.get("eval_samples", 1)}
    values = defaults | inherited(model, from_run, given)
    settings = EvalSetSettings.parse(without_default_reward(values))

    if not settings.data.eval_data:
        raise QarlError("--data is required. Give files, a hub data set, or arithmetic.")
    users_rewards = [reward for reward in settings.rewards.reward if reward not in GRADERS]
    if users_rewards and "reward" not in given:
        raise QarlError(
            f"the run was trained with the reward {users_rewards[0]}, and code that a folder names is never run "
            "unasked. Name the rewards with --reward."
        )
    for name in ("tools", "environment"):
        if values.get(name) and name not in given:
            raise QarlError(
                f"the run was trained with {flag(name)} {values[name]}, and code that a folder names is never run "
                f"unasked. Give {flag(name)} again."
            )
    if settings.sampling.temperature == 0 and settings.sampling.needs_sampling:
        if "temperature" in given:
            raise QarlError(
                "--temperature 0 is greedy, so several samples, --top-k and --top-p would change nothing. "
                "Raise it, or leave them out."
            )
        return settings.changed(temperature=1.0)
    return settings


def resolve_pair(model: str, other: str, given: dict[str, Any]) -> tuple[EvalSetSettings, EvalSetSettings]:
    """For --against. Both are measured as the first run among them is, but a run keeps its quantization and prompts."""
    leader = other if stored_settings(user_path(other)) and not stored_settings(user_path(model)) else model
    shared = resolve(leader, given)
    names = PolicySettings.fields()
    flags = only(given, names)
    return shared.changed(**inherited(model, names, flags)), shared.changed(**inherited(other, names, flags))
