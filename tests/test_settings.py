import subprocess
import sys

import pytest

import qarl
from qarl.cli import main
from qarl.settings import closest
from qarl.training.settings import TrainSettings

NAMES = TrainSettings.fields()


def test_a_slip_of_one_letter_is_led_to_the_setting():
    for name in filter(lambda name: len(name) > 7, NAMES):
        for typo in (name[:3] + name[4:], name + "s", name[:2] + name[3] + name[2] + name[4:]):
            assert typo in NAMES or closest(typo, NAMES) == name


@pytest.mark.parametrize(
    "name",
    "batch_size lora_alpha lora_dropout use_vllm gradient_checkpointing bf16 save_dir min_p ref_model".split(),  # noqa: SIM905
)
def test_a_setting_that_qarl_lacks_is_not_led_to_an_unrelated_one(name):
    assert closest(name, NAMES) is None


def test_every_setting_is_under_one_heading_and_comes_back_from_its_part():
    listed = [name for fields in TrainSettings.sections().values() for name in fields]
    assert sorted(listed) == sorted(NAMES)
    settings = TrainSettings.parse({"model": "any", "seed": 7, "lr": 0.5})
    assert (settings.sampling.seed, settings.update.seed, settings.optimizer.lr) == (7, 7, 0.5)
    assert TrainSettings.parse(settings.values()).values() == settings.values()


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"qarl {qarl.__version__}\n"


@pytest.mark.slow
def test_a_type_checker_knows_the_keywords_and_the_results(tmp_path):
    (tmp_path / "script.py").write_text(
        "import qarl\n"
        'learner = qarl.Learner("m", "w4a16", lora_rank=4)\n'
        'text: str = learner.policy.generate(["a"])[0].text\n'
        'qarl.train(model="m", reward=["math", len], learning_rate=1.0)\n'
    )
    command = [sys.executable, "-m", "mypy", "--ignore-missing-imports", "--follow-imports=silent", "script.py"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'script.py:4: error: Unexpected keyword argument "learning_rate"' in errors and "Found 1 error" in errors
