"""What the run folder keeps of a step: a line of metrics, and a row for each response."""

from dataclasses import asdict
from statistics import fmean

from torch import Tensor

from qarl.evaluate.grading import episode_figures
from qarl.evaluate.paired import row_hash
from qarl.learn.learner import Metrics
from qarl.records import EpisodeLog, Problem, Rollout
from qarl.rewards.rewarder import Rewards
from qarl.run.logs import Row
from qarl.training.error_tokens import Span, error_metrics
from qarl.training.experience import Experience

_SUMMED = ("updates/applied", "updates/skipped", "responses/trained", "tokens/trained")


def experience_metrics(experience: Experience) -> Row:
    """Of everything that was sampled, also what dynamic sampling replaced."""
    rollouts, rewards = experience.rollouts, experience.rewards
    lengths = [rollout.length for rollout in rollouts]
    episode_metrics = {f"episode/{name}": value for name, value in episode_figures(rollouts).items()}
    return {
        **experience.graded.metrics,
        "reward/mean": None if rewards.isnan().all() else rewards.nanmean().item(),
        "response/length": fmean(lengths),
        "response/truncated": fmean(not rollout.finished for rollout in rollouts),
        "entropy": fmean([rollout.entropy for rollout in rollouts], lengths),
        "tokens/generated": sum(lengths),
        "groups/sampled": len(rewards),
        "groups/informative": experience.informative().double().mean().item(),
        **error_metrics(experience.errors),
        **episode_metrics,
    }


def update_metrics(updates: list[Metrics]) -> Row:
    """A step's metrics, from those of each of its updates."""
    # The loss, and any metrics of a user's own, are averaged. The rest are replaced below.
    metrics: Row = {}
    for name in dict.fromkeys(name for update in updates for name in update):
        values = [value for update in updates if (value := update.get(name)) is not None]
        metrics[name] = sum(values) / len(values) if values else None
    for name in _SUMMED:
        metrics[name] = sum(update[name] or 0 for update in updates)

    # The first update that trained anything ran on the weights that sampled.
    trained = [update for update in updates if update["responses/trained"]]
    for name in ("mismatch/max_abs", "mismatch/kl"):
        metrics[name] = trained[0][name] if trained else None
    metrics["band/dropped"] = _share_dropped(trained) if trained else 0.0
    metrics["band/dropped_later"] = _share_dropped(trained[1:])

    norms = [update["grad_norm"] or 0.0 for update in updates if update["updates/applied"]]
    if norms:
        metrics["grad_norm"] = fmean(norms)
    else:
        metrics["grad_norm"] = None if metrics["updates/skipped"] else 0.0
    # Flips are counted from the weights that sampled, so the last count covers the whole step.
    metrics["weights/flipped"] = updates[-1]["weights/flipped"]
    metrics["lr"] = updates[-1]["lr"]
    return metrics


def experience_rows(step: int, experience: Experience, advantages: Tensor, with_tokens: bool) -> list[Row]:
    samples = advantages.shape[1]
    rows = response_rows(
        step, experience.problems, experience.rollouts, experience.graded, experience.errors, samples, with_tokens
    )
    rewards = experience.rewards.flatten().tolist()
    for row, reward, advantage in zip(rows, rewards, advantages.flatten().tolist(), strict=True):
        row.update(reward=reward, advantage=advantage)
    return rows


def response_rows(
    step: int,
    problems: list[Problem],
    rollouts: list[Rollout],
    rewards: Rewards,
    errors: list[list[Span]],
    samples: int,
    with_tokens: bool,
) -> list[Row]:
    rows = []
    for index, (problem, rollout) in enumerate(zip(problems, rollouts, strict=True)):
        row: Row = {
            "step": step,
            "group": index // samples,
            "prompt": problem.prompt,
            "answer": problem.answer,
            "response": rollout.text,
            "reward": rewards.total[index],
            "correct": rewards.correct[index] if rewards.has_accuracy else None,
            "scores": {name: scores[index] for name, scores in rewards.scores.items()},
            "extras": rewards.extras[index],
            "finished": rollout.finished,
            "tokens": rollout.length,
            "errors": [asdict(span) for span in errors[index]],
        }
        if with_tokens:
            row.update(prompt_ids=rollout.prompt_ids, token_ids=rollout.token_ids, logprobs=rollout.logprobs)
        if rollout.episode:
            row.update(messages=rollout.messages, row_hash=row_hash(problem), **_episode_fields(rollout.episode))
            if with_tokens:
                row.update(mask=rollout.mask)
        rows.append(row)
    return rows


def _episode_fields(log: EpisodeLog) -> Row:
    return {
        "prompt_messages": log.prompt_messages,
        "turns": len(log.turn_lengths),
        "calls": log.calls,
        "failed_calls": log.failed_calls,
        "failure": log.failure,
    }


def _share_dropped(updates: list[Metrics]) -> float | None:
    """Over the responses of all these updates. None if there are none, or a user's loss does not report it."""
    dropped = total = 0.0
    for update in updates:
        share, count = update["band/dropped"], update["responses/trained"] or 0
        if share is not None:
            dropped += round(share * count, 9)  # Rounding gives back the whole number that the share was made of.
            total += count
    return dropped / total if total else None
