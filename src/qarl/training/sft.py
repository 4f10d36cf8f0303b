"""`--objective sft`: cross-entropy on the data's own responses, through the same quantized forward as RL."""

from collections.abc import Callable

from qarl.data.loading import ProblemSet
from qarl.data.turns import TurnEncoder
from qarl.evaluate.grading import Encoded
from qarl.learn.learner import Learner
from qarl.learn.passes import Passes
from qarl.run.folder import RunFolder
from qarl.training import changes
from qarl.training.assemble import keep_calibration, make_learner, open_model
from qarl.training.dataset import Conversations
from qarl.training.held_out_loss import HeldOutLoss
from qarl.training.memory import check_memory
from qarl.training.run import Callback, TrainingRun
from qarl.training.settings import TrainSettings

# These compare the learner with a sampler, or with an earlier policy.
_ONLY_FOR_RL = ("mismatch/", "band/")


def run_sft_loop(run: TrainingRun, dataset: Conversations, learner: Learner, schedule: Callable[[int], float]) -> None:
    for step in run.remaining_steps():
        sequences = dataset.next_batch()
        with run.clock.timing("update"):
            metrics = learner.forward_backward(sequences, loss="sft")
            metrics |= learner.optim_step(schedule(step))
        run.end_step(step, {name: value for name, value in metrics.items() if not name.startswith(_ONLY_FOR_RL)})


def load_and_fine_tune(
    settings: TrainSettings,
    training: ProblemSet,
    evaluation: dict[str, ProblemSet],
    folder: RunFolder,
    callback: Callback | None,
) -> None:
    loop = settings.loop
    # The estimates of memory take a conversation for a prompt, with next to nothing after it.
    unsampled = settings.changed(samples_per_prompt=1, updates_per_step=1, max_new_tokens=1, overlong_tokens=0)
    model = open_model(unsampled, folder)
    encoder = TurnEncoder(model, settings.prompts, changes.first_date(folder))
    most_tokens = min(settings.prompts.max_prompt_tokens, model.config.max_positions)
    conversations = encoder.encode_all(training, most_tokens)
    sets = {name: encoder.encode_all(held_out, most_tokens) for name, held_out in evaluation.items()}

    # To the checks that RL shares, each whole sequence is a prompt.
    as_prompts: Encoded = []
    for conversation in conversations:
        for sequence in conversation.sequences:
            as_prompts.append((conversation, sequence.prompt_ids + sequence.token_ids))
    changes.check_prompts(folder, loop.model, as_prompts, data_was_reread=False, new_encodings=list)
    folder.check_length(loop.total_steps(len(conversations)))
    if loop.memory_check:
        check_memory(model.config, unsampled, max(len(ids) for _, ids in as_prompts), folder.ranks)

    learner = make_learner(settings, folder, model)
    dataset = Conversations(conversations, loop.prompts_per_step, settings.update.seed)
    passes = Passes(learner.state, settings.update, folder.ranks)
    evaluator = HeldOutLoss(passes, sets, settings.evaluation.eval_every)
    run = TrainingRun(folder, learner, dataset, evaluator, loop, callback)
    keep_calibration(folder, learner)
    with run.going():
        run_sft_loop(run, dataset, learner, settings.optimizer.lr_at)
