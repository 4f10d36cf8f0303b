"""The paper's recipes. Nothing is downloaded: a stand-in for the hub gives each set's columns, filled with sums."""

import json
import math
import re
import tomllib
from pathlib import Path

import pytest

import qarl
from qarl.data.loading import load_evaluation, load_training
from qarl.data.prompts import encode_problems
from qarl.model.families import read_config
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.training.recipes import BUNDLED, resolve

CONFIGS = json.loads((Path(__file__).parents[2] / "benchmarks/paper_models.json").read_text())
# As published: the number of values in each checkpoint.
PARAMETERS = {
    "qwen2.5-math-1.5b": 1_543_714_304,
    "qwen2.5-math-7b": 7_615_616_512,
    "qwen3-8b-base": 8_190_735_360,
    "qwen3-30b-a3b-base": 30_532_122_624,
}
SETS = ["aime24", "aime25", "amc23", "MATH-500", "minervamath", "olympiadbench"]
each_recipe = pytest.mark.parametrize("name", PARAMETERS)


def hub_row(name, question, answer):
    worked = f"Add them: \\boxed{{{answer}}}"
    return {
        "Elliott/Openr1-Math-46k-8192": {
            "prompt": [{"role": "system", "content": "Think aloud."}, {"role": "user", "content": question}],
            "target": [{"role": "assistant", "content": "A long trace."}],
            "reward_model": {"ground_truth": answer, "style": "rule"},
        },
        "math-ai/aime24": {"problem": question, "solution": f"\\boxed{{{answer}}}"},
        "math-ai/aime25": {"problem": question, "answer": answer},
        "math-ai/amc23": {"question": question, "answer": answer},
        "HuggingFaceH4/MATH-500": {"problem": question, "solution": worked, "answer": answer},
        "math-ai/minervamath": {"question": question, "answer": answer},
        "math-ai/olympiadbench": {
            "question": question,
            "solution": [worked],
            "final_answer": [answer],
            "context": None,
        },
    }[name]


@pytest.fixture
def hub(monkeypatch):
    import datasets

    def load_dataset(name, config, split):
        assert config is split is None
        split, terms = ("train", range(1, 9)) if "46k" in name else ("test", [0])
        rows = [hub_row(name, f"{n}+1?", str(n + 1)) for n in terms]
        return datasets.DatasetDict({split: datasets.Dataset.from_list(rows)})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


@each_recipe
def test_every_value_is_marked_as_the_papers_or_ours(name):
    text = (BUNDLED / f"{name}.toml").read_text()
    assert re.findall(r"^(\w+) = .*  # (?:paper|ours)$", text, re.MULTILINE) == list(tomllib.loads(text))


@each_recipe
def test_the_model_has_its_published_size_and_room_for_the_recipe(name):
    settings = resolve(name, {})
    config = read_config(CONFIGS[settings.loop.model])
    assert sum(map(math.prod, config.shapes.values())) == PARAMETERS[name]
    assert settings.prompts.max_prompt_tokens + settings.sampling.max_new_tokens <= config.max_positions
    plan = make_plan(config, settings.quant)
    assert {(plan[layer].weights.bits, plan[layer].group) for layer in config.projections} == {(4, 128)}


@each_recipe
def test_training_and_the_six_sets_are_read_and_asked_alike(name, hub):
    import tiny

    settings, tokenizer = resolve(name, {}), tiny.make_tokenizer()

    def first(problems):
        problem, ids = encode_problems(problems, tokenizer, settings.prompts)[0]
        return tokenizer.decode(ids), problem.answer

    asked = f"s:{settings.prompts.system_prompt}\nu:"
    assert first(load_training(settings.data)) == (f"{asked}1+1?\na:", "2")
    evaluated = {key: first(problems) for key, problems in load_evaluation(settings.data).items()}
    assert evaluated == dict.fromkeys(SETS, (f"{asked}0+1?\na:", "1"))


@each_recipe
def test_a_step_updates_a_tiny_model_of_the_family_with_no_mismatch(name, hub, tiny_model, tmp_path):
    model = tiny_model(CONFIGS[resolve(name, {}).loop.model]["model_type"])
    # Enough responses that a few end in the right digit by chance.
    sizes = {"steps": 1, "prompts_per_step": 4, "samples_per_prompt": 64, "max_new_tokens": 8, "eval_samples": 1}
    _, step = qarl.train(name, model=model, out=tmp_path, **sizes).metrics
    assert step["updates/applied"] > 0
    before, after = (ModelFolder(path).value("model.layers.0.self_attn.v_proj.weight") for path in (model, tmp_path))
    assert not before.equal(after)
    assert step["mismatch/max_abs"] == 0
    assert all(f"eval/{each}/accuracy" in step for each in SETS)
