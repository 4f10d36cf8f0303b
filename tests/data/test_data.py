import datetime
import json
import sys
from decimal import Decimal

import numpy as np
import pytest

from qarl.data.loading import load_evaluation, load_training, save_sources
from qarl.data.overlap import warn_of_overlap
from qarl.data.settings import DataSettings
from qarl.errors import QarlError

ROWS = [
    {"question": "One?", "answer": "025", "more": {"tags": ["a"]}},
    {"question": "Two?", "answer": "2", "more": None},
]


def write(path, rows=ROWS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(data, **settings):
    return load_training(DataSettings(data=data, **settings))


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return module


def test_sources_are_concatenated_and_a_named_column_is_used_where_it_exists(tmp_path):
    own = write(tmp_path / "own.jsonl", [{"Frage": "Drei?", "answer": 3}])
    settings = DataSettings(data=[own, ROWS], eval_data=[ROWS], prompt_column="Frage")
    assert [problem.prompt for problem in load_training(settings)] == ["Drei?", "One?", "Two?"]
    assert [problem.prompt for problem in load_evaluation(settings)["held-out"]] == ["One?", "Two?"]


def test_evaluation_sets_have_distinct_readable_names(tmp_path):
    paths = ["gsm8k/test.jsonl", "math500/test.jsonl", "a/hard.jsonl", "b/hard.jsonl", "my set.jsonl"]
    sources = [*(write(tmp_path / path) for path in paths), "arithmetic", ROWS, ROWS]
    names = ["gsm8k-test", "math500-test", "a-hard", "b-hard", "my-set", "arithmetic", "held-out", "held-out-2"]
    assert list(load_evaluation(DataSettings(eval_data=sources))) == names
    assert load_evaluation(DataSettings()) == {}


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    same = write(tmp_path / "a.jsonl", [dict(reversed(row.items())) for row in ROWS])
    assert train(same).fingerprint == train(ROWS).fingerprint
    changed = [ROWS[::-1], ROWS[:1], *([ROWS[0] | {name: "x"}, ROWS[1]] for name in ROWS[0])]
    assert len({train(rows).fingerprint for rows in [ROWS, *changed]}) == 6


def test_saved_sources_read_back_to_the_same_problems_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "own" / "test.jsonl")
    odd = {"day": datetime.date(2024, 1, 2), "array": np.eye(2), "set": {1, 2}, "gap": float("nan"), "raw": b"\xff"}
    rows = [{"question": "é\u2028\r\n?", "answer": Decimal("1.10"), "keys": {1: (2,)}} | odd]
    settings = DataSettings(data=[iter(rows), "arithmetic"], eval_data=[rows, ROWS, "own/test.jsonl"])
    expected = load_training(settings), load_evaluation(settings)
    saved = save_sources(settings, tmp_path / "run")
    save_sources(DataSettings(data=ROWS), tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    again = DataSettings(**saved)
    assert (load_training(again), load_evaluation(again)) == expected
    assert save_sources(again, tmp_path / "other") == saved


def test_overlap_is_counted_whatever_the_case_spacing_or_added_instructions(caplog):
    long = "Kim has 3 apples and buys 4 more. How many does she have?"
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Solve: {long} Show your work."}]

    def rows(*prompts):
        return [{"prompt": prompt, "answer": 1} for prompt in prompts]

    held_out = rows("what is  1+2?", "What is 1 - 2?", long, long.replace("4", "5"))
    settings = DataSettings(data=rows("What is 1 + 2?", chat), eval_data=[held_out, ROWS])
    assert warn_of_overlap(load_training(settings), load_evaluation(settings)) == {"held-out": 2, "held-out-2": 0}
    assert len(caplog.messages) == 1
    assert "2 of the 4 evaluation problems" in caplog.text
    assert warn_of_overlap(train(held_out), {"chat": train(rows(chat))}) == {"chat": 1}


def test_games_that_share_a_prompt_overlap_only_if_their_rows_do():
    def games(*pairs):
        return train([{"prompt": prompt, "answer": secret} for prompt, secret in pairs])

    training = games(("Guess.", 1), ("Guess.", 2), ("Find the key.", 3))
    sets = {"new": games(("Guess.", 3)), "same": games(("Guess.", 2)), "question": games(("find the key.", 4))}
    assert warn_of_overlap(training, sets, are_games=True) == {"new": 0, "same": 1, "question": 1}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "--data is required"),
        ("", "no such file"),
        ("trian.jsonl", "no such file"),
        ("folder/train.jsonl", "no such file"),
        ("x" * 5000, "no such file"),
        ("arithmetic:dev", "no dev split"),
        (7, "give a path"),
        ([[("Q?", 1)]], "row 1: a row needs named columns"),
        ([{"question": "Q?", "answer": 1, "image": object()}], "row 1: a column holds"),
    ],
    ids=lambda value: str(value)[:20].split(" object")[0],
)
def test_a_bad_source_is_refused_with_its_cause(data, message):
    with pytest.raises(QarlError, match=message):
        load_training(DataSettings.parse({"data": data}))


def test_a_hub_name_says_how_to_install_datasets(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(QarlError, match=r"qarl-rl\[datasets\]"):
        train("owner/name")


def test_datasets_objects_and_folders_give_the_same_problems_as_rows(datasets, tmp_path):
    whole = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=whole, test=whole.select([1]))
    splits.save_to_disk(tmp_path / "saved")
    write(tmp_path / "files" / "train.jsonl")
    write(tmp_path / "files" / "test.jsonl", ROWS[1:])
    for source in (whole, whole.to_iterable_dataset(), whole.with_format("numpy"), whole.to_pandas()):
        assert train(source).problems == train(ROWS).problems
    for source in (splits, tmp_path / "saved", tmp_path / "files"):
        assert train(source).problems == train(ROWS).problems
        assert [len(each) for each in load_evaluation(DataSettings(eval_data=source)).values()] == [1]
    assert len(train(f"{tmp_path}/saved:test")) == len(train(f"{tmp_path}/files::train[:1]")) == 1
    for folder in ("saved", "files"):
        assert train(f"{tmp_path}/{folder}:train[1:]").problems == train(ROWS[1:]).problems
    with pytest.raises(QarlError, match=r"no dev split \(it has: train, test\)"):
        train(f"{tmp_path}/saved:dev")


@pytest.mark.parametrize(
    ("qualifier", "config", "split"),
    [
        ("", None, None),
        (":main", "main", None),
        (":test", None, "test"),
        (":main:train[:9]", "main", "train[:9]"),
        (":train[:100]", None, "train[:100]"),
        (":hard[10%:20%]", None, "hard[10%:20%]"),
        (":train+test[:5]", None, "train+test[:5]"),
    ],
)
def test_a_hub_name_passes_its_config_and_split_to_datasets(datasets, monkeypatch, qualifier, config, split):
    def load_dataset(*arguments, **keywords):
        assert (arguments, keywords) == (("owner/name", config), {"split": split})
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert len(train(f"owner/name{qualifier}")) == 2


def numbered(count):
    return [{"question": f"Tom has {number} pens. How many?", "answer": number} for number in range(count)]


def parts(rows, *others):
    settings = DataSettings(data=[rows], eval_data=["held-out", *others])
    training, evaluation = load_training(settings), load_evaluation(settings)
    return [problem.answer for problem in training], [problem.answer for problem in evaluation["held-out"]]


@pytest.mark.parametrize(("count", "held"), [(2, 1), (51, 11), (1500, 200)])
def test_a_fifth_of_the_questions_and_at_most_200_are_held_out_of_training(count, held):
    training, held_out = parts(numbered(count))
    assert len(held_out) == held
    assert sorted(map(int, training + held_out)) == list(range(count))


def test_a_question_that_repeats_in_another_case_or_spacing_counts_once():
    rows = numbered(50)
    again = [row | {"question": row["question"].upper().replace(".", " . ")} for row in rows]
    assert parts(rows + again + rows) == parts(rows)


def test_questions_that_differ_only_in_a_sign_are_not_repeats():
    training, held_out = parts([{"question": "3 + 2?", "answer": 5}, {"question": "3 - 2?", "answer": 1}])
    assert sorted(training + held_out) == ["1", "5"]


def test_the_order_of_the_rows_does_not_change_what_is_held_out():
    assert parts(numbered(50))[1] == parts(numbered(50)[::-1])[1]


def test_other_evaluation_sets_keep_their_places_beside_the_held_out_part():
    sets = load_evaluation(DataSettings(data=[numbered(20)], eval_data=["arithmetic", "held-out", ROWS]))
    assert [(name, len(each)) for name, each in sets.items()] == [
        ("arithmetic", 200),
        ("held-out", 4),
        ("held-out-2", 2),
    ]


def test_nothing_is_held_out_or_removed_unless_asked():
    assert len(train([numbered(10) * 2], eval_data="arithmetic")) == 20


def test_the_held_out_part_is_saved_by_name_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "held-out").mkdir()
    settings = DataSettings(data=[numbered(20)], eval_data="held-out")
    again = DataSettings(**save_sources(settings, tmp_path / "data"))
    assert load_evaluation(again)["held-out"].fingerprint == load_evaluation(settings)["held-out"].fingerprint


@pytest.mark.parametrize(("data", "message"), [([], "run folder"), ([ROWS[:1] * 3], "only one question")])
def test_holding_out_needs_training_data_with_two_questions(data, message):
    with pytest.raises(QarlError, match=message):
        load_evaluation(DataSettings(data=data, eval_data="held-out"))
