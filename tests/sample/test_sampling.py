"""What the engine draws, and where it stops."""

import shutil
from functools import partial

import pytest
import torch
from tiny import END, edit_json, make_model, make_tokenizer, random_ids
from transformers import TopKLogitsWarper, TopPLogitsWarper

import qarl
from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import QuantSettings
from qarl.sample.generate import generate
from qarl.sample.sampling import Sampling, draw
from qarl.sample.settings import EngineSettings

PROMPTS = [random_ids(5), random_ids(19, seed=1), random_ids(5)]


@pytest.fixture(scope="module")
def policy(tiny_model):
    return qarl.load(tiny_model())


def transformer(path, kernels):
    folder = ModelFolder(path)
    return Transformer(Weights.quantize(folder.config, make_plan(folder.config, QuantSettings()), kernels, folder))


def tokens(rollouts):
    return [rollout.token_ids for rollout in rollouts]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (-1, 1), (5, 1), (1, 1), (99, 1), (0, 0.8), (0, 1e-9), (6, 0.7)])
def test_tokens_are_drawn_as_transformers_would_and_scored_over_the_whole_vocabulary(kernels, tiny_model, top_k, top_p):
    """Evenly spaced uniforms hit each token in proportion to its probability. Granite divides its logits by 1.5."""
    count, logits = 1000, torch.randn(1, 37, generator=torch.Generator().manual_seed(0))
    scaled = kept = logits / 1.5 / 0.6
    kept = TopKLogitsWarper(top_k)(None, kept) if top_k > 0 else kept
    kept = TopPLogitsWarper(top_p)(None, kept) if top_p < 1 else kept

    model = transformer(tiny_model("granitemoe"), kernels)
    inputs = logits.repeat(count, 1), (torch.arange(count, dtype=torch.float64) + 0.5) / count
    scores = draw(model, *(x.to(kernels.device) for x in inputs), Sampling(temperature=0.6, top_k=top_k, top_p=top_p))
    drawn = scores.tokens.cpu()
    assert kept[0, drawn].isfinite().all()
    assert (drawn.bincount(minlength=37) - count * kept.softmax(1)[0]).abs().max() <= 1
    torch.testing.assert_close(scores.logprobs.cpu(), scaled.log_softmax(1)[0, drawn])


def test_greedy_decoding_follows_transformers_best_token(tiny_model):
    first, second = qarl.load(tiny_model("qwen2"), "bf16").generate(PROMPTS[:1], 2, 20, temperature=0, ignore_eos=True)
    assert first.token_ids == second.token_ids
    logprobs = make_model("qwen2")(torch.tensor([PROMPTS[0] + first.token_ids])).logits[0, 4:-1].log_softmax(1)
    torch.testing.assert_close(first.logprobs, logprobs.amax(1), rtol=0, atol=0.04)


def test_a_rollouts_entropy_is_the_mean_over_its_tokens(tiny_model):
    [rollout] = qarl.load(tiny_model(), "bf16").generate(PROMPTS[:1], 1, 20, temperature=0.5, ignore_eos=True)
    logits = make_model("llama")(torch.tensor([PROMPTS[0] + rollout.token_ids])).logits[0, 4:-1] / 0.5
    assert rollout.entropy == pytest.approx(
        torch.distributions.Categorical(logits=logits).entropy().mean().item(), 0.01
    )


@pytest.mark.parametrize(("asked", "cuda_graphs"), [(4, True), (4, False), (1000, True)])
def test_top_logprobs_are_transformers_and_change_no_sample(tiny_model, asked, cuda_graphs):
    """Granite divides its logits, and top-k sampling must not narrow what is reported."""
    policy = qarl.load(tiny_model("granite"), "bf16", cuda_graphs=cuda_graphs)
    sampling = {"samples": 2, "max_new_tokens": 12, "temperature": 0.7, "top_k": 2, "ignore_eos": True}
    [(_, plain)] = policy.stream(PROMPTS[:1], Sampling(**sampling))
    [(_, ranked)] = policy.stream(PROMPTS[:1], Sampling(**sampling, top_logprobs=asked))
    assert tokens(ranked) == tokens(plain) and plain[0].top is None
    for rollout in ranked:
        logits = make_model("granite")(torch.tensor([PROMPTS[0] + rollout.token_ids])).logits[0, 4:-1]
        expected = (logits / 0.7).log_softmax(1)
        close = partial(torch.testing.assert_close, rollout.top.logprobs, rtol=0, atol=0.08)
        close(expected.topk(min(asked, 269)).values)
        close(expected.gather(1, rollout.top.token_ids))
        is_sampled = rollout.top.token_ids == torch.tensor(rollout.token_ids)[:, None]
        torch.testing.assert_close(rollout.top.logprobs[is_sampled], rollout.logprobs, rtol=0, atol=1e-6)


def test_each_seed_step_prompt_and_sample_has_its_own_stream():
    keys = [
        (seed, step, prompt, sample) for seed in (0, 1) for step in (0, 1) for prompt in (0, 1) for sample in (0, 1)
    ]
    assert len({Sampling(seed=seed, step=step).rng(*rest).random() for seed, step, *rest in keys}) == len(keys)


def test_a_response_does_not_depend_on_what_else_is_sampled(kernels, tiny_model):
    sample = partial(generate, transformer(tiny_model(), kernels), None, EngineSettings())
    whole = tokens(sample(PROMPTS, Sampling(samples=2, max_new_tokens=6)))
    assert len(set(map(tuple, whole))) == 6
    assert tokens(sample(PROMPTS[2:], Sampling(samples=1, max_new_tokens=4, first_prompt=2))) == [whole[4][:4]]


def test_each_end_token_ends_a_response_and_the_models_sampling_keys_are_ignored(policy, tiny_model, tmp_path):
    folder, ends = shutil.copytree(tiny_model(), tmp_path / "model"), [*range(40, 60), END]
    edit_json(folder / "generation_config.json", eos_token_id=ends, do_sample=True, top_k=1, repetition_penalty=5.0)
    ending = qarl.load(folder)
    endless = policy.generate(PROMPTS, 8, 12, ignore_eos=True)
    assert tokens(ending.generate(PROMPTS, 8, 12, ignore_eos=True)) == tokens(endless)
    assert all(len(rollout.token_ids) == 12 and not rollout.finished for rollout in endless)

    rollouts = ending.generate(PROMPTS, 8, 12)
    for rollout, whole in zip(rollouts, tokens(endless), strict=True):
        end = next((at for at, token in enumerate(whole) if token in ends), 12)
        assert (rollout.token_ids, rollout.finished) == (whole[: end + 1], end < 12)
        assert rollout.text == make_tokenizer().decode([token for token in whole[:end] if token < END])
        assert len(rollout.logprobs) == len(rollout.token_ids)
    assert {rollout.finished for rollout in rollouts} == {True, False}
    assert len({rollout.token_ids[-1] for rollout in rollouts if rollout.finished}) > 3


def test_ids_beyond_the_tokenizer_are_sampled_and_scored_like_any_other(policy):
    rollouts = [each for each in policy.generate(PROMPTS, 4, 20) if max(each.token_ids) > END]
    assert rollouts
    assert all(torch.equal(policy.logprobs(each.prompt_ids, each.token_ids), each.logprobs) for each in rollouts)


@pytest.mark.parametrize(
    ("stop", "kept", "text"),
    [("\n\nQ:", "1 é\n\nQ:", "1 é"), (["Q", "é"], "1 é", "1 "), ("1", "1", ""), ("<|endoftext|>", None, None)],
)
def test_a_stop_string_ends_the_response_and_is_cut_from_its_text(tiny_model, monkeypatch, stop, kept, text):
    policy = qarl.load(tiny_model(), cuda_graphs=False)  # A replayed step would not ask the script.
    tokenizer, whole = make_tokenizer(), "1 é\n\nQ: 2"
    script = iter(tokenizer.encode(f"{whole}<|endoftext|> and more"))

    def scripted(model, logits, *_):
        return model.kernels.score(logits, 1.0, torch.tensor([next(script)], device=logits.device))

    monkeypatch.setattr("qarl.sample.runner.draw", scripted)
    [rollout] = policy.generate(PROMPTS[:1], 1, 16, ignore_eos=True, stop=stop)
    assert rollout.finished
    assert rollout.token_ids == tokenizer.encode(kept or whole + stop)
    assert rollout.text == (text if kept else whole)


def test_a_cache_too_small_for_one_response_is_refused(tiny_model):
    with pytest.raises(QarlError, match="--kv-cache-gib"):
        qarl.load(tiny_model(), kv_cache_gib=1e-6).generate(PROMPTS)
