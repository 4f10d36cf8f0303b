"""`--objective sft` and `loss="sft"`, against transformers' cross-entropy."""

import pytest
import tiny
import torch
from training.runs import flags, outcome, train, write_rows

import qarl
from qarl.cli import main
from qarl.errors import QarlError
from qarl.run.report.content import describe_run

ROWS = [{"question": f"What is {n} + {n}?", "answer": f"Twice {n} is {2 * n}."} for n in range(10)]
SHORT = {"objective": "sft", "steps": 3, "prompts_per_step": 3, "lr": 3e-3}


def fine_tune(model, out, **settings):
    return qarl.train(model=model, out=out, **SHORT | {"data": ROWS[:8], "eval_data": ROWS[8:]} | settings)


def transformers_loss(model, rows):
    """The tiny template has no end token, so a response is followed by its newline and then by one."""
    tokenizer = tiny.make_tokenizer()
    logprobs = []
    for row in rows:
        prompt, response = tokenizer.encode(f"u:{row['question']}\na:"), tokenizer.encode(f"{row['answer']}\n")
        logprobs.append(tiny.transformers_logprobs(model, prompt, [*response, tiny.END]))
    return -torch.cat(logprobs).mean()


def test_the_loss_and_its_gradient_are_transformers_cross_entropy(tiny_model):
    oracle = tiny.make_model("llama")
    expected = transformers_loss(oracle, ROWS)
    expected.backward()
    learner = qarl.Learner(tiny_model(), "bf16", micro_batch_tokens=80, backward="float")
    conversations = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}] for row in ROWS
    ]
    assert learner.forward_backward(conversations, loss="sft")["loss"] == pytest.approx(expected.item(), abs=0.01)
    for name, theirs in oracle.named_parameters():
        assert (learner.state.masters.parameters[name].grad - theirs.grad).norm() < 0.03 * theirs.grad.norm(), name
    with pytest.raises(QarlError, match="advantages"):
        learner.forward_backward(conversations)


def test_rollouts_of_earlier_weights_are_learned_without_a_ratio(tiny_model):
    learner = qarl.Learner(tiny_model())
    rollouts = learner.policy.generate(["Q"], samples=2, max_new_tokens=5)
    assert learner.forward_backward(rollouts, loss="sft")["mismatch/max_abs"] == 0
    learner.optim_step(lr=0.01)
    logprobs = torch.cat([learner.policy.logprobs(each.prompt_ids, each.token_ids) for each in rollouts])
    assert learner.forward_backward(rollouts, loss="sft")["loss"] == pytest.approx(-logprobs.mean().item())


def test_a_run_lowers_the_held_out_loss_says_so_and_can_start_rl(tiny_model, tmp_path, capsys):
    data, held_out = write_rows(tmp_path / "a.jsonl", ROWS[:8]), write_rows(tmp_path / "b.jsonl", ROWS[8:])
    words = flags(model=tiny_model(), out=tmp_path / "run", data=data, eval_data=held_out, top_k=5, **SHORT)
    assert main(["train", *words]) == 0
    out, err = capsys.readouterr()
    [evaluation] = describe_run(tmp_path / "run")["evaluations"]
    before, after = evaluation["before"]["value"], evaluation["after"]["value"]
    assert before == pytest.approx(transformers_loss(tiny.make_model("llama"), ROWS[8:]).item(), abs=0.05)
    assert after < before - 0.5
    assert f"Loss on b: {before:.3f} before, {after:.3f} after" in out and "ismatch" not in out + err
    assert "step 3/3  loss " in err and f"loss on b: {after:.3f}" in err and "unused: --top-k." in err
    assert not list(tmp_path.glob("run/rollouts/*"))
    assert train(tmp_path / "run", tmp_path / "rl", steps=1).metrics[-1]["mismatch/max_abs"] == 0


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2, "scheme": "w4a16", "kl_coef": 0.1}])
def test_a_resumed_run_equals_an_unbroken_one(tiny_model, tmp_path, settings):
    whole = fine_tune(tiny_model(), tmp_path / "whole", **settings)
    fine_tune(tiny_model(), tmp_path / "resumed", steps=2, **settings)
    assert outcome(fine_tune(tiny_model(), tmp_path / "resumed", **settings)) == outcome(whole)
    assert whole.metrics[-1]["weights/flipped"] > 0
    with pytest.raises(QarlError, match="--response-column was not set"):
        fine_tune(tiny_model(), tmp_path / "resumed", response_column="answer", **settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"correction": "tis"}, "--correction"),
        ({"advantage": "raw"}, "--advantage"),
        ({"tools": "tools.py:add"}, "--tools"),
        ({"objective": "grpo", "response_column": "answer"}, "--response-column"),
        ({"response_column": "absent"}, "Check --response-column"),
    ],
)
def test_settings_that_contradict_the_objective_are_refused(tiny_model, tmp_path, settings, named):
    with pytest.raises(QarlError, match=named):
        fine_tune(tiny_model(), tmp_path / "run", **settings)
