"""Evaluation during a run: when it is due, its metrics, and its responses."""

from statistics import fmean

from qarl.evaluate.grading import Encoded, Evaluation, episode_figures, grade_rollouts
from qarl.evaluate.paired import Scores, by_problem, paired_difference, problem_key
from qarl.records import Rollout
from qarl.rewards.rewarder import Rewarder
from qarl.run.folder import RunFolder
from qarl.run.logs import Row
from qarl.sample.episodes import Episodes
from qarl.sample.generate import in_order
from qarl.sample.policy import Policy
from qarl.sample.sampling import Sampling
from qarl.training.clock import Clock
from qarl.training.error_tokens import find_errors
from qarl.training.metrics import response_rows

_EXAMPLES = 32


class Evaluator:
    def __init__(
        self,
        policy: Policy,
        rewarder: Rewarder,
        sets: dict[str, Encoded],
        sampling: Sampling,
        every: int,
        folder: RunFolder,
        episodes: Episodes | None = None,
    ) -> None:
        self.sets = sets
        self.examples: dict[str, list[Row]] = {}
        """The responses to the first few problems, "before" training and "after" it."""
        self._policy = policy
        self._episodes = episodes
        self._rewarder = rewarder
        self._sampling = sampling
        self._every = every
        self._folder = folder

    def is_due(self, step: int, last_step: int) -> bool:
        on_schedule = self._every > 0 and step % self._every == 0
        return bool(self.sets) and (on_schedule or step == last_step)

    def has_covered(self, metrics: Row) -> bool:
        return all(f"eval/{name}/accuracy" in metrics for name in self.sets)

    def score(self, metrics: Row) -> float | None:
        """What the best checkpoint is chosen by: the mean evaluation reward, which for a grader is its accuracy."""
        rewards = [metrics.get(f"eval/{name}/reward") for name in self.sets]
        known = [reward for reward in rewards if reward is not None]
        return fmean(known) if known else None

    def evaluate(self, step: int) -> Row:
        """Evaluate every set, keep the responses in the run folder, and give the metrics."""
        clock = Clock()
        first_rows = self._folder.evaluation(0) if step else []
        # A resumed run may evaluate at another temperature, and that difference would pass for a gain.
        first_rows = [row for row in first_rows if row.get("temperature") == self._sampling.temperature]
        metrics: Row = {}
        rows: list[Row] = []
        examples: list[Row] = []
        for name, problems in self.sets.items():
            with clock.timing("eval"):
                evaluation = self._sample_and_grade(problems, step)
            before = [row for row in first_rows if row.get("set") == name]
            for key, value in _figures(evaluation, before).items():
                metrics[f"eval/{name}/{key}"] = value
            rows += self._rows(step, name, evaluation)
            examples += _examples(evaluation, self._sampling.samples)
        self._folder.record_evaluation(step, rows)
        self.examples["after" if step else "before"] = examples[:_EXAMPLES]
        return metrics | clock.metrics

    def _sample_and_grade(self, problems: Encoded, step: int) -> Evaluation:
        ranks = self._folder.ranks
        share = ranks.share(len(problems))
        prompts = [ids for _, ids in problems[share]]
        sampling = self._sampling.model_copy(update={"first_prompt": share.start})
        own_problems = [problem for problem, _ in problems[share]]
        rollouts = in_order(self._policy.stream(prompts, sampling, own_problems, self._episodes))
        return grade_rollouts(self._rewarder, problems, rollouts, sampling.samples, step, ranks)

    def _rows(self, step: int, name: str, evaluation: Evaluation) -> list[Row]:
        problems, rollouts = evaluation.problems, evaluation.rollouts
        errors = [find_errors(rollout.text) for rollout in rollouts]
        with_tokens = self._folder.settings.log_tokens
        rows = response_rows(step, problems, rollouts, evaluation.rewards, errors, self._sampling.samples, with_tokens)
        return [{"set": name, "temperature": self._sampling.temperature} | row for row in rows]


def _figures(evaluation: Evaluation, before: list[Row]) -> Row:
    """One set's metrics. `before` holds its responses at step 0, if they were kept."""
    summary, graded = evaluation.summary, evaluation.rewards.has_accuracy
    figures: Row = {
        "accuracy": summary.accuracy,
        "accuracy_low": summary.interval[0],
        "accuracy_high": summary.interval[1],
        "reward": evaluation.rewards.metrics["reward/mean"],
        "problems": summary.problems,
        "graded": int(graded),
        **episode_figures(evaluation.rollouts),
    }
    if gain := paired_difference(_logged_scores(before, graded), evaluation.scores(graded)):
        figures.update(gain=gain.mean, gain_low=gain.interval[0], gain_high=gain.interval[1])
    return figures


def _logged_scores(rows: list[Row], by_accuracy: bool) -> Scores:
    keys = [problem_key(row["prompt"], row["answer"], row.get("row_hash")) for row in rows]
    return by_problem(keys, [row["correct" if by_accuracy else "reward"] for row in rows])


def _examples(evaluation: Evaluation, samples: int) -> list[Row]:
    """The first response to each of the first few problems."""
    examples = []
    for index in range(0, len(evaluation.rollouts), samples)[:_EXAMPLES]:
        prompt = evaluation.problems[index].prompt
        response = _in_brief(evaluation.rollouts[index])
        examples.append({"prompt": prompt, "response": response, "correct": evaluation.rewards.correct[index]})
    return examples


def _in_brief(rollout: Rollout) -> str:
    """The response. For an episode, every message after the prompt, with what the model was told in brackets."""
    if rollout.episode is None:
        return rollout.text
    parts = []
    for message in rollout.messages[rollout.episode.prompt_messages :]:
        parts.append(message["content"] if message["role"] == "assistant" else f"[{message['content']}]")
    return " ".join(parts)
