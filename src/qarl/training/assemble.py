"""Loading the model, and putting a run's parts together."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from qarl.calibrate.store import write_copy
from qarl.data.loading import ProblemSet
from qarl.data.prompts import encode_problems, new_encodings, prompt_room
from qarl.distributed.ranks import Ranks
from qarl.episodes.host import Host
from qarl.evaluate.grading import Encoded
from qarl.kernels.select import select_kernels
from qarl.learn.advantages import Advantage, load_advantage
from qarl.learn.learner import Learner
from qarl.learn.objectives import OBJECTIVES, make_objective
from qarl.learn.saved import Start
from qarl.learn.settings import LearnerSettings
from qarl.learn.user_functions import NamedFunction
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.rewards.rewarder import Rewarder
from qarl.run import origin
from qarl.run.folder import RunFolder
from qarl.run.identity import digest
from qarl.run.logs import Row
from qarl.sample.episodes import Episodes
from qarl.sample.sampling import Sampling
from qarl.settings import only
from qarl.training import changes
from qarl.training.dataset import Dataset
from qarl.training.evaluator import Evaluator
from qarl.training.experience import Collector
from qarl.training.loop import run_loop
from qarl.training.memory import check_memory, least_capacity, settle_gradient_sync
from qarl.training.run import Callback, TrainingRun
from qarl.training.samplers import make_sampler
from qarl.training.settings import TrainSettings

logger = logging.getLogger(__name__)


def load_and_train(
    settings: TrainSettings,
    training: ProblemSet,
    evaluation: dict[str, ProblemSet],
    rewarder: Rewarder,
    host: Host | None,
    folder: RunFolder,
    callback: Callback | None,
    data_was_reread: bool,
) -> dict[str, list[Row]]:
    """Gives the examples of responses before and after."""
    loop, ranks = settings.loop, folder.ranks
    # A user's objective has GRPO's defaults for the advantage and for dynamic sampling.
    defaults = make_objective(settings.objective) or OBJECTIVES["grpo"]
    objective = _load_objective(settings.objective.objective)
    advantage = _same_on_all_ranks(load_advantage(loop.advantage or defaults.advantage), ranks)
    dynamic_sampling = defaults.dynamic_sampling if loop.dynamic_sampling is None else loop.dynamic_sampling

    model = open_model(settings, folder)
    problems, sets = _encode(settings, folder, model, training, evaluation, data_was_reread)
    episodes = Episodes(host, model, settings.prompts, changes.first_date(folder)) if host else None
    steps = loop.total_steps(len(problems))
    folder.check_length(steps)
    rewarder.max_steps = steps
    rewarder.steps_per_epoch = len(problems) / loop.prompts_per_step
    longest_prompt = max(len(ids) for _, ids in problems)
    if ranks.size > 1:
        settings = _with_gradient_sync(settings, model, longest_prompt, folder)
    if loop.memory_check:
        check_memory(model.config, settings, longest_prompt, ranks)

    learner = make_learner(settings, folder, model)
    sampling = Sampling.taken_from(settings.sampling, samples=loop.samples_per_prompt)
    training_sampling = Sampling.taken_from(sampling, top_logprobs=settings.objective.top_logprobs)
    dataset = Dataset(problems, loop.prompts_per_step, training_sampling, ranks)
    collector = Collector(rewarder, loop, dynamic_sampling, sampling.max_new_tokens, ranks)
    eval_sampling = Sampling.taken_from(
        sampling, samples=settings.evaluation.eval_samples, temperature=settings.evaluation.eval_temperature
    )
    evaluator = Evaluator(
        learner.policy, rewarder, sets, eval_sampling, settings.evaluation.eval_every, folder, episodes
    )

    with closing(make_sampler(settings, learner, episodes)) as sampler:
        learner.expects_exact &= sampler.exact
        run = TrainingRun(folder, learner, dataset, evaluator, loop, callback)
        keep_calibration(folder, learner)
        sampler.load(learner.state.version)
        with run.going():
            # The rewarder must not refer to the run: that cycle would keep the learner's memory after the run.
            stop = run.stop
            rewarder.interrupted = lambda: stop.signal is not None
            run_loop(run, dataset, sampler, collector, learner, advantage, objective, settings.optimizer.lr_at)
    return evaluator.examples


def make_learner(settings: TrainSettings, folder: RunFolder, model: ModelFolder) -> Learner:
    # Without adapters or a KL penalty, a checkpoint replaces every weight, so the first ones do not matter.
    needs_first_weights = settings.update.lora_rank or settings.objective.kl_coef
    if needs_first_weights and folder.has_changed(origin.WEIGHTS, origin.weights_fingerprint(model)):
        raise changes.model_changed(folder, settings.loop.model, "weights")

    logger.info("Loading %s in %s.", settings.loop.model, settings.quant.scheme)
    has_calibration = folder.remembered(origin.CALIBRATION_CHECKSUM) is not None
    start = Start(model, run=folder.path if has_calibration else None)
    learner = Learner(start, **only(settings.values(), LearnerSettings.fields()))
    if checksum := learner.state.calibration.checksum:
        folder.remember(origin.CALIBRATION_CHECKSUM, checksum)
    return learner


def keep_calibration(folder: RunFolder, learner: Learner) -> None:
    """Write a new run's own copy. The folder must have been restored, which makes it a run."""
    if folder.remembered(origin.CALIBRATION_CHECKSUM) is None:
        write_copy(folder.path, learner.state.calibration, learner.state.folder.config, folder.ranks)


def _load_objective(choice: str | Callable[..., Any]) -> str | Callable[..., Any]:
    """A user's file is loaded now, so that a mistake in it is reported before the model is."""
    if isinstance(choice, str) and choice in OBJECTIVES:
        return choice
    return NamedFunction.load("objective", choice)


def _same_on_all_ranks(advantage: Advantage, ranks: Ranks) -> Advantage:
    """All ranks get the first one's result, even if it is random. If it fails on one, all raise."""
    return lambda rewards: ranks.on_each(lambda: advantage(rewards))[0]


def open_model(settings: TrainSettings, folder: RunFolder) -> ModelFolder:
    """Open the model that the run began with, and refuse what its config shows to be hopeless."""
    name = settings.loop.model
    model = origin.open_model(name, folder.remembered(origin.COMMIT))
    if model.commit:
        folder.remember(origin.COMMIT, model.commit)
    prompt_room(model.config.max_positions, settings.sampling.max_new_tokens)
    plan = make_plan(model.config, settings.quant)
    device = select_kernels(settings.hardware.device, plan.values()).device.type
    _check_hosts(model, device, folder.ranks)
    if settings.loop.memory_check:
        check_memory(model.config, settings, longest_prompt=1, ranks=folder.ranks)
    changes.warn_of_changes(folder, settings, device)
    return model


def _with_gradient_sync(
    settings: TrainSettings, model: ModelFolder, longest_prompt: int, folder: RunFolder
) -> TrainSettings:
    device = select_kernels(settings.hardware.device).device
    capacity = least_capacity(device, folder.ranks)
    on_gpus = device.type == "cuda"
    settled = settle_gradient_sync(model.config, settings, longest_prompt, folder.ranks.size, on_gpus, capacity)
    changes.warn_if_changed(folder, "--gradient-sync", settled.update.gradient_sync)
    return settled


def _check_hosts(model: ModelFolder, device: str, ranks: Ranks) -> None:
    """Each host finds the model, and a device, by itself. One matrix is enough to tell two revisions apart."""
    if ranks.size > 1:
        first_projection = next(iter(model.config.projections))
        matrix = model.value(f"{first_projection}.weight")
        copy = (model.raw_config, digest([matrix.float().numpy()]))
        ranks.require_same({"kind of device": device, "copy of the model": copy})


def _encode(
    settings: TrainSettings,
    folder: RunFolder,
    model: ModelFolder,
    training: ProblemSet,
    evaluation: dict[str, ProblemSet],
    data_was_reread: bool,
) -> tuple[Encoded, dict[str, Encoded]]:
    room = prompt_room(model.config.max_positions, settings.sampling.max_new_tokens)
    encode = partial(
        encode_problems,
        tokenizer=model.tokenizer,
        settings=settings.prompts,
        limit=room,
        now=changes.first_date(folder),
        resuming=bool(folder.saved_steps()),
    )
    problems = encode(training)
    explain = partial(new_encodings, training, model.tokenizer, settings.prompts)
    changes.check_prompts(folder, settings.loop.model, problems, data_was_reread, explain)
    return problems, {name: encode(problem_set) for name, problem_set in evaluation.items()}
