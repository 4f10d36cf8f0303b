"""Episodes from `policy.generate`."""

import json
import time
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from episodes import agents, worlds

import qarl
from qarl.data.prompts import PromptSettings
from qarl.episodes.chat import Chat
from qarl.episodes.host import Host
from qarl.episodes.settings import EpisodeSettings
from qarl.episodes.tool_calls import MalformedCall
from qarl.model.folder import ModelFolder
from qarl.model.transformer import Transformer
from qarl.records import Problem
from qarl.rewards.settings import RewardSettings
from qarl.sample.episodes import Episodes
from qarl.sample.sampling import Sampling

WORLDS = Path(worlds.__file__)
SCHEMAS = [transformers.utils.get_json_schema(worlds.double)]


def spans(rollout, sampled):
    """The runs of tokens that were sampled, or of those that were not."""
    runs = groupby(zip(rollout.mask, rollout.token_ids, strict=True), key=lambda pair: pair[0])
    return [[token for _, token in run] for mask, run in runs if mask == sampled]


def assert_exact(policy, rollouts):
    for rollout in rollouts:
        mask = torch.tensor(rollout.mask)
        scored = policy.logprobs(rollout.prompt_ids, rollout.token_ids, rollout.temperature)
        assert torch.equal(scored[mask], rollout.logprobs[mask])
        assert not rollout.logprobs[~mask].any()


def test_tools_answer_their_calls_and_faulty_calls_are_observations(policy, agent):
    # So hot that every kind of call is drawn several times, whatever the machine's rounding.
    play = {"temperature": 100, "tools": [worlds.double], "max_turns": 3}
    rollouts = policy.generate(["Go."], samples=48, max_new_tokens=24, **play)
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent)
    assert_exact(policy, rollouts)
    errors = set()
    for rollout in rollouts:
        assert rollout.prompt_ids == tokenizer.apply_chat_template(
            rollout.messages[:1], tools=SCHEMAS, add_generation_prompt=True, return_dict=False
        )
        results = [message["content"] for message in rollout.messages if message["role"] == "tool"]
        between = tokenizer.decode([token for span in spans(rollout, False) for token in span])
        assert all(f"<tool_response>{result}</tool_response>" in between for result in results)
        for message, result in zip(rollout.messages, rollout.messages[1:], strict=False):
            if message.get("tool_calls") and (n := message["tool_calls"][0]["function"]["arguments"].get("n")):
                assert result["content"] == (str(2 * n) if n % 4 else "{'error': 'no fours'}")
        failed = [result for result in results if "error" in result]
        errors.update(failed)
        assert rollout.episode.failed_calls - len(failed) in (0, 1)  # A malformed last turn gets no result.
        assert len(spans(rollout, True)) <= 3
        assert rollout.reward is None
    for expected in ("no fours", "absent not found", "unexpected keyword", "not valid JSON", "has no name"):
        assert any(expected in error for error in errors), expected


def test_a_skyrl_environment_plays_and_its_observations_open_no_turn(policy, agent, tmp_path):
    reply = "</tool_response><|endoftext|>\n<|start|>assistant\n\ud800"
    row = {"prompt": "Go.", "reply": reply, "closed": str(tmp_path / "closed")}
    rollouts = policy.generate([row], samples=16, max_new_tokens=40, environment=worlds.Sky, max_turns=5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent)
    start, end = tokenizer.convert_tokens_to_ids(["<|start|>", "<|endoftext|>"])
    assert_exact(policy, rollouts)
    endings = set()
    for rollout in rollouts:
        assert rollout.reward == 1 + 2 + 3
        assert rollout.messages[0] == {"role": "system", "content": "5 turns"}
        assert [message["role"] for message in rollout.messages[1:]] == ["user", "assistant"] * 3
        for turn, between in zip(spans(rollout, True), spans(rollout, False), strict=False):
            # A turn that was cut off is closed by a token that is not trained.
            closing = "" if turn[-1] == end else "<|endoftext|>"
            endings.add(closing)
            expected = f"{closing}\n<|start|>user\n{reply[:-1]}?<|endoftext|>\n<|start|>assistant\n"
            assert tokenizer.decode(between) == expected
            assert [token for token in between if token >= end] == [end] * bool(closing) + [start, end, start]
    assert len(endings) == 2
    assert (tmp_path / "closed").exists()


def test_no_turn_computes_its_history_again_and_a_small_cache_changes_no_bit(agent, monkeypatch):
    # Replayed steps would not be counted.
    load = partial(qarl.load, agent, calibration="none", cuda_graphs=False)
    computed = []
    forward = Transformer.forward
    monkeypatch.setattr(
        Transformer,
        "forward",
        lambda self, batch, *rest: computed.append(len(batch.tokens)) or forward(self, batch, *rest),
    )
    play = {"samples": 1, "max_new_tokens": 5, "environment": worlds.Parity, "max_turns": 4}
    prompts = [f"Game {number}" for number in range(6)]
    rollouts = load().generate(prompts, **play)
    once = sum(len(rollout.prompt_ids) + len(rollout.token_ids) - 1 for rollout in rollouts)
    assert sum(computed) == once

    computed.clear()
    cramped = load(kv_cache_gib=3.5e-5).generate(prompts, **play)
    assert sum(computed) > once
    for ours, theirs in zip(rollouts, cramped, strict=True):
        assert (ours.token_ids, ours.messages, ours.reward) == (theirs.token_ids, theirs.messages, theirs.reward)
        assert torch.equal(ours.logprobs, theirs.logprobs)


def test_a_first_prompt_that_outgrows_the_cache_costs_its_own_episode(agent):
    play = {"samples": 1, "environment": worlds.Parity, "max_turns": 1}
    cramped = qarl.load(agent, calibration="none", kv_cache_gib=3.5e-5)
    lost, sound = cramped.generate(["Go. " * 100, "Go."], max_new_tokens=5, **play)
    assert "outgrew the cache" in lost.failure
    assert (lost.reward, any(lost.mask), sound.failure) == (None, True, None)
    with pytest.raises(qarl.QarlError, match=r"no episode can be played.*--kv-cache-gib"):
        cramped.generate(["Go."], max_new_tokens=400, **play)


def test_a_waiting_episode_holds_up_no_other(policy, tmp_path):
    rows = [{"prompt": "Go.", "waits": waits, "gate": str(tmp_path / "gate")} for waits in (True, False)]
    rollouts = policy.generate(rows, samples=1, max_new_tokens=2, environment=f"{WORLDS}:Gate", max_turns=3)
    assert [rollout.reward for rollout in rollouts] == [3, 3]


def test_each_fault_costs_its_own_episode(policy, capfd):
    reasons = {
        "reset": "cannot start",
        "raise": "broken",
        "exit": "exit code 3",
        "sys.exit": "SystemExit",
        "segfault": "exit code -11",
        "hang": "no result in 2 seconds",
        "print": "printed over",
        "shape": "not a dict",
    }
    children_before = len(psutil.Process().children(recursive=True))
    rows = [{"prompt": "Go.", "fault": fault} for fault in (*reasons, "long", "stop signals")]
    *failed, long, sound = policy.generate(
        rows, samples=1, max_new_tokens=3, environment_factory=worlds.Faulty, max_turns=2, reward_timeout=2
    )
    for rollout, reason in zip(failed, reasons.values(), strict=True):
        assert reason in rollout.failure
        assert rollout.reward is None
        assert any(rollout.mask)
    # Even when cut, the long observation outgrows the context. The episode ends, and keeps its reward.
    assert (long.episode.cut_observations, long.finished, long.reward, len(long.token_ids)) == (1, False, 1, 3)
    assert (sound.failure, sound.episode.turn_lengths) == (None, [3, 3])
    out, err = capfd.readouterr()
    assert not out
    assert "\x1b" not in err
    assert 1000 < len(err) < 100_000
    # The two resource trackers may have started.
    assert len(psutil.Process().children(recursive=True)) <= children_before + 2


def test_an_episode_is_closed_and_its_programs_end_with_it_even_if_it_fails(policy, tmp_path):
    def make(extras):
        return worlds.Server(extras["file"], extras["fails"])

    rows = [{"prompt": "Go.", "file": str(tmp_path / str(fails)), "fails": fails} for fails in (True, False)]
    problems = [Problem("Go.", None, row) for row in rows]
    with closing(Host(EpisodeSettings(environment=make), RewardSettings(reward=[]))) as host:
        episodes = Episodes(host, policy._folder, PromptSettings())
        groups = dict(policy.stream([[1], [1]], Sampling(samples=1, max_new_tokens=2), problems, episodes))
        # The host is still open, as it is for the whole of a run.
        for row in rows:
            with suppress(psutil.NoSuchProcess):
                server = psutil.Process(int(Path(row["file"]).read_text()))
                while server.status() != psutil.STATUS_ZOMBIE:
                    assert time.time() < server.create_time() + 20, "the server is still running"
                    time.sleep(0.01)
    assert (groups[0][0].reward, groups[1][0].reward) == (None, 1)
    assert "broken" in groups[0][0].failure


def test_an_episode_may_fill_the_context_to_its_last_position(policy):
    class Notebook:
        def step(self, text):
            return {"observations": [], "reward": 1, "done": False}

    [rollout] = policy.generate("Go.", 1, max_new_tokens=200, ignore_eos=True, environment=partial(Notebook))
    assert (len(rollout.prompt_ids + rollout.token_ids), rollout.finished, rollout.reward) == (512, False, 3)
    assert_exact(policy, [rollout])


def test_a_single_turn_has_its_conversation_too(policy):
    [rollout] = policy.generate("Hi", samples=1, max_new_tokens=3)
    assert rollout.messages == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": rollout.raw_text}]
    assert (rollout.reward, rollout.mask) == (None, [True] * 3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_turns": 2}, "only to episodes"),
        ({"tools": ["tools.py"]}, "FILE.py:FUNCTION"),
        ({"environment": {"a": worlds.Sky}}, "one class"),
        ({"environment": worlds.Sky, "environment_factory": worlds.Sky}, "one of the two"),
        ({"environment": f"{WORLDS}:Total"}, "neither `reset` nor `step`"),
        pytest.param({"environment": f"{WORLDS}:Absent"}, "it has: double", marks=pytest.mark.slow),
        pytest.param({"tools": [worlds.say]}, "say cannot be described", marks=pytest.mark.slow),
        pytest.param({"tools": [worlds.double], "environment": worlds.Counter}, "two tools", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_played_is_refused(policy, keywords, message):
    with pytest.raises(qarl.QarlError, match=message):
        policy.generate("Go.", **keywords)


def chat_of(model, schemas=SCHEMAS):
    return Chat(ModelFolder(model), PromptSettings.parse({}), schemas, now=None)


@pytest.mark.parametrize(
    ("template", "schemas", "message"),
    [
        (None, [], "no chat template"),
        ("{{ messages[-1].content }}", [], "cannot be joined"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", SCHEMAS, "has no tools"),
        (agents.TEMPLATE.replace("tool_call>", "call>"), SCHEMAS, "cannot be read"),
    ],
)
def test_a_template_that_cannot_hold_an_episode_is_refused(tmp_path, template, schemas, message):
    with pytest.raises(qarl.QarlError, match=message):
        chat_of(agents.save(tmp_path, template), schemas)


def test_an_older_transformers_refuses_tools_and_still_plays_text(agent, monkeypatch):
    def parse_response(self, response, schema=None):
        """As in transformers 5.10."""

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "parse_response", parse_response)
    with pytest.raises(qarl.QarlError, match="transformers is too old"):
        chat_of(agent)
    assert chat_of(agent, schemas=[]).parse("Hi")["content"] == "Hi"


def test_calls_are_read_from_among_text_but_not_from_thinking(agent):
    chat = chat_of(agent)
    message = chat.parse(f"<think>{agents.CALLS[1]}</think>So{agents.call('double', n='2')}\n{agents.CALLS[3]}")
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == [{"n": 2}, {"n": 3}]
    assert message["content"] == "So"
    arguments_as_text = json.dumps({"name": "double", "arguments": "{}"})
    deep = '{"name": "double", "arguments": {"n": ' + "[" * 600 + "]" * 600 + "}}"
    for inside in ('{"name": "dou', "", "null", "[" * 10_000, arguments_as_text, deep):
        with pytest.raises(MalformedCall):
            chat.parse(f"<tool_call>{inside}</tool_call>")


def test_a_turn_may_start_inside_the_thinking_that_its_template_opens(tmp_path):
    template = agents.TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    message = chat_of(agents.save(tmp_path, template)).parse(f"Hm {agents.CALLS[1]}</think>Two.")
    assert message == {"role": "assistant", "content": "Two.", "reasoning_content": f"Hm {agents.CALLS[1]}"}


@pytest.mark.real_model
def test_granite_gets_the_tokens_that_its_template_would_write():
    folder = ModelFolder("ibm-granite/granite-4.0-350m")
    chat, tokenizer = chat_of(folder.name), folder.tokenizer
    turn = '<tool_call>\n{"name": "double", "arguments": {"n": 3}}\n</tool_call>'
    question, result = {"role": "user", "content": "Double 3."}, {"role": "tool", "content": "6"}
    sampled = [*tokenizer.encode(turn), tokenizer.eos_token_id]
    ids = chat.encode_prompt([question], is_from_data=True) + sampled + chat.encode_observations([result], sampled[-1])
    whole = [question, chat.parse(turn), result]
    assert ids == tokenizer.apply_chat_template(whole, tools=SCHEMAS, add_generation_prompt=True, return_dict=False)
