import json
import re

from qarl.cli import main


def test_json_gives_a_line_for_each_usable_problem_and_the_counts_on_standard_error(tmp_path, capsys):
    path = tmp_path / "set.csv"
    path.write_text("Frage,answer\nOne?,025\nOne?,025\nTwo?,\n")
    assert main(["data", str(path), "--json", "--prompt-column", "Frage"]) == 0
    out, err = capsys.readouterr()
    assert [json.loads(line) for line in out.splitlines()] == [{"prompt": "One?", "answer": "025"}] * 2
    assert "1 repeated and kept, 1 skipped" in err


def test_a_missing_answer_column_exits_2_unless_none_is_needed(tmp_path, capsys):
    path = tmp_path / "set.csv"
    path.write_text("id,text,label\n1,One?,1\n")
    assert main(["data", str(path)]) == 2
    error = capsys.readouterr().err
    assert "has no answer column (it has: id, text, label). Name one with --answer-column." in error
    assert "--no-answer" in error
    assert main(["data", str(path), "--no-answer"]) == 0


def test_the_terminal_never_obeys_the_data(tmp_path, capsys):
    path = tmp_path / "set.jsonl"
    path.write_text(json.dumps({"question (\x1b[2J)": "\x1b[31mred\x9b", "answer": "\x07"}))
    for flags in ([], ["--json"]):
        assert main(["data", str(path), *flags]) == 0
        shown = "".join(capsys.readouterr())
        assert "red" in shown
        assert not set(shown) & set("\x1b\x9b\x07")


def test_a_reward_that_pays_a_copy_of_the_prompt_is_found_out(tmp_path, capsys):
    path = tmp_path / "set.csv"
    path.write_text("question,answer\nMake 24,24\nMake 15,15\n")
    reward = tmp_path / "reward.py"
    reward.write_text("def score(completions, answer, **_): return [a in c for c, a in zip(completions, answer)]")
    assert main(["data", str(path), "--reward", f"{reward}:score"]) == 0
    out, err = capsys.readouterr()
    assert re.search(r"the reference +2 of 2", out)
    assert re.search(r"an empty response +0 of 2", out)
    assert "pays a copy of the prompt on 2 of 2" in err


def test_a_sound_reward_gets_no_warning_and_leaves_the_json_alone(tmp_path, capsys):
    path = tmp_path / "set.csv"
    path.write_text("question,correct_answer,distractor1\nSky?,blue,red\n")
    assert main(["data", str(path), "--reward", "choice", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["prompt"].startswith("Sky?")
    assert re.search(r"the reference +1 of 1", err)
    assert "warning" not in err
