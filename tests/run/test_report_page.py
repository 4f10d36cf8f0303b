"""The report in a real browser."""

import json

import pytest
from run.browser import Browser
from run.standin import rollout
from run.written import write_run
from selenium.webdriver import ActionChains, Keys

from qarl.cli import main

HOSTILE = '</script><!--<script>window.ran=1</script><img src=x onerror="window.ran=1"> $runs &amp;'
METRICS = [
    *("reward/mean", "response/length", "response/truncated", "entropy", "grad_norm", "mismatch/max_abs"),
    *("band/dropped", "errors/repetition", "errors/garbled", "weights/flipped", "time/rollout", "time/step"),
]
STEPS = [{"step": step, **dict.fromkeys(METRICS, step / 4), "mismatch/kl": None} for step in (1, 2, 3)]
REWARDS = [{"step": step, "reward/mean": step / 4} for step in (1, 2, 3)]
FIRST_CHART = """
    const points = (line) => line.data.map((point) => [point.step, point.value]);
    return Chart.instances[0].data.datasets.map((line) => [line.label, points(line)]);
"""
HAS_INK = """
    const pixels = (chart) => chart.ctx.getImageData(0, 0, chart.width, chart.height).data;
    return Object.values(Chart.instances).map((chart) => pixels(chart).some(Boolean));
"""


@pytest.fixture(scope="module")
def browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some run folders. The page must raise no error."""

    def open_report(*runs, width=1200, address=""):
        page = tmp_path / "page.html"
        assert main(["report", *runs, "--out", str(page)]) == 0
        browser.set_width(width)
        browser.set_theme("light")
        browser.driver.get(page.as_uri() + address)

    yield open_report
    assert browser.errors() == []


def evaluation(step, name="sums", **figures):
    return {"step": step} | {f"eval/{name}/{figure}": value for figure, value in figures.items()}


def facts(browser, within=".evaluation"):
    return dict(zip(browser.texts(f"{within} dt"), browser.texts(f"{within} dd"), strict=True))


def right_and_wrong(step):
    return [rollout(step, response=f"{word} {step}", correct=word == "yes") for word in ("yes", "no")]


def test_the_page_compares_runs_and_shows_their_text_as_text(browser, show, tmp_path):
    metrics = [evaluation(0, HOSTILE, accuracy=0.25), *STEPS[:2]]
    spans = [{"kind": "repetition", "start": 2, "end": 6}, {"kind": "garbled", "start": 7, "end": 8}]
    hostile = {"prompt": [{"role": "user", "content": HOSTILE}], "answer": HOSTILE, "response": HOSTILE}
    hostile |= {"reward": None, "scores": {HOSTILE: 1, "math": None}, "extras": {HOSTILE: HOSTILE}}
    rollouts = [rollout(1), rollout(2, **hostile), rollout(2, group=1, response="😀 haha \ufffd!", errors=spans)]
    evaluated = [rollout(0, set=HOSTILE)]
    first = write_run(tmp_path / "a" / "<b>", metrics, rollouts, evaluated, lr=0.5, system_prompt=HOSTILE)
    show(first, write_run(tmp_path / "b" / "<b>", STEPS[:1], lr=0.25))

    assert browser.run("return window.ran ?? document.querySelectorAll('img, b, [src], [href]').length") == 0
    titles = {"Reward", f"Accuracy on {HOSTILE}", "Response length", "Entropy", "Mismatch", "Outside the trust band"}
    assert set(browser.texts("#charts h3")) > titles | {"Error tokens", "Where the time went"}
    assert browser.texts("#differences td") == ["lr", "0.5", "0.25", "system_prompt", HOSTILE, "–"]
    assert browser.texts(".prompt") == ["1 + 1", f"user: {HOSTILE}"]
    assert browser.texts(".text") == ["😀 haha \ufffd!", HOSTILE]
    assert browser.texts(".text mark") == ["haha", "\ufffd"]
    assert browser.texts(".extras") == [f"{HOSTILE}: {HOSTILE}"]
    assert f"{HOSTILE} 1" in browser.texts(".response .muted")
    assert browser.run(FIRST_CHART) == [["a/<b>", [[1, 0.25], [2, 0.5]]], ["b/<b>", [[1, 0.25]]]]
    assert set(browser.run(HAS_INK)) == {True}

    browser.choose("#filter", "responses with error tokens")
    assert browser.texts(".text") == ["😀 haha \ufffd!"]
    browser.choose("#filter", "all responses")
    browser.choose("#step", "1")
    assert browser.texts(".text") == ["response 1"]
    browser.find("#search").send_keys("absent")
    assert browser.texts(".text") == []
    browser.choose("#run", "b/<b>")
    assert browser.texts("#count") == ["No responses have been recorded."]


def test_wrong_responses_are_listed_and_counts_say_what_the_page_holds(browser, show, tmp_path):
    # The verdict decides, and not the reward, which is 1 for all of these.
    small = [rollout(1, group=n // 8, response=str(n), correct=n % 16 > 0) for n in range(64)]
    large = [rollout(2, group=n // 8, response=f"{n} " * 2000, correct=n < 90) for n in range(100)]
    show(write_run(tmp_path / "run", REWARDS, small + large))

    held = len(browser.texts(".text"))
    assert 0 < held < 100
    rest = "of them, and rollouts/step-000002.jsonl has them all."
    assert browser.texts("#count") == [f"100 responses in training, step 2. This page holds {held} {rest}"]
    browser.choose("#filter", "wrong responses")
    wrong = [int(text.split()[0]) for text in browser.texts(".text")]
    assert min(wrong) >= 90
    assert browser.texts("#count") == [f"10 wrong responses in training, step 2. This page holds {len(wrong)} {rest}"]

    browser.choose("#step", "1")
    assert browser.texts(".text") == ["0", "16", "32", "48"]
    browser.choose("#filter", "all responses")
    assert len(browser.texts(".text")) == 64
    assert browser.texts("#count") == ["64 responses in training, step 1."]


def test_responses_with_no_verdict_are_not_called_wrong(browser, show, tmp_path):
    rows = [rollout(1, response=str(reward), reward=reward, correct=None) for reward in (0.0, 0.5)]
    show(write_run(tmp_path / "run", REWARDS, rows), address="#filter=wrong")
    assert browser.texts(".text") == []
    assert "not marked right or wrong" in browser.texts("#count")[0]
    browser.choose("#filter", "responses with no positive reward")
    assert browser.texts(".text") == ["0.0"]


def test_the_first_and_last_evaluation_of_each_set_can_be_browsed(browser, show, tmp_path):
    rows = [rollout(step, set=name, response=f"{name} {step}") for step in (0, 1, 3) for name in ("sums", "a/b")]
    show(write_run(tmp_path / "run", REWARDS, [rollout(1)], rows))
    browser.choose("#source", "evaluation on a/b")
    assert (browser.texts("#step option"), browser.texts(".text")) == (["0", "3"], ["a/b 3"])
    browser.choose("#step", "0")
    assert browser.texts(".text") == ["a/b 0"]


def test_the_selection_survives_a_reload_and_follows_back(browser, show, tmp_path):
    rows = right_and_wrong(1) + right_and_wrong(2)
    show(write_run(tmp_path / "a", REWARDS), write_run(tmp_path / "b", REWARDS, rows))

    def state():
        controls = [browser.chosen(menu) for menu in ("#run", "#step", "#filter")]
        return [*controls, browser.find("#search").get_property("value"), browser.texts(".text")]

    browser.choose("#run", "b")
    browser.choose("#step", "1")
    browser.choose("#filter", "wrong responses")
    browser.find("#search").send_keys("1 + 1")
    selected = ["b", "1", "wrong responses", "1 + 1", ["no 1"]]
    assert state() == selected
    browser.driver.refresh()
    assert state() == selected

    (tmp_path / "elsewhere.html").write_text("<p>Another page")
    browser.driver.get((tmp_path / "elsewhere.html").as_uri())
    browser.driver.back()
    assert state() == selected
    browser.driver.back()
    browser.wait_until(lambda: len(browser.texts(".text")) == 2)
    assert state() == ["b", "1", "all responses", "", ["yes 1", "no 1"]]


def test_an_address_that_no_longer_fits_gives_the_nearest_selection(browser, show, tmp_path):
    rows = [rollout(step) for step in (1, 5, 20)]
    show(write_run(tmp_path / "run", REWARDS, rows), address="#run=gone&source=gone&filter=%&step=7")
    assert (browser.chosen("#step"), browser.chosen("#filter")) == ("5", "all responses")
    assert browser.texts(".text") == ["response 5"]


BEFORE = evaluation(0, accuracy=0.25, accuracy_low=0.18, accuracy_high=0.34, reward=0.1, problems=100, graded=1)
AFTER = evaluation(2, accuracy=0.5, accuracy_low=0.4, accuracy_high=0.6, reward=0.3, problems=100, graded=1)
AFTER |= evaluation(2, gain=0.25, gain_low=0.125, gain_high=0.375)


def test_the_summary_gives_before_after_and_the_paired_difference(browser, show, tmp_path):
    show(write_run(tmp_path / "run", [BEFORE, AFTER], reward=["own.py:with_acc"]))
    assert browser.texts(".evaluation h3") == ["Accuracy on sums"]
    assert facts(browser) == {
        "Before": "25%\n95%: 18% to 34%",
        "After, at step 2": "50%\n95%: 40% to 60%",
        "Paired difference": "+25 points\n95%: +12.5 to +37.5",
        "Problems": "100",
    }
    assert facts(browser, ".card > .facts")["Steps"] == "2"


@pytest.mark.parametrize(
    ("metrics", "title", "text"),
    [
        ([BEFORE, REWARDS[2]], "After", "–\nnot evaluated"),
        ([BEFORE, AFTER, REWARDS[2]], "So far, at step 2", "50%\n95%: 40% to 60%"),
    ],
)
def test_an_unfinished_run_has_no_result(browser, show, tmp_path, metrics, title, text):
    show(write_run(tmp_path / "run", metrics, finished=False, steps=10))
    assert facts(browser, ".card > .facts")["Steps"] == "3 of 10\nunfinished"
    assert facts(browser)["Before"].startswith("25%")
    assert facts(browser)[title] == text


def test_a_set_that_was_added_later_has_no_before(browser, show, tmp_path):
    show(write_run(tmp_path / "run", [evaluation(1, accuracy=0.25), evaluation(2, accuracy=0.5)]))
    assert (facts(browser)["Before"], facts(browser)["Paired difference"]) == ("–\nnot evaluated", "–")


@pytest.mark.parametrize(
    ("logged", "difference"),
    [
        (
            {"graded": 0, "gain": 0.2, "gain_low": -0.1, "gain_high": 0.5},
            ("Paired difference", "+0.2\n95%: -0.1 to +0.5, so it may be noise"),
        ),
        ({}, ("Difference", "+0.2\nno interval was logged")),
    ],
    ids=["logged", "released"],
)
def test_a_reward_with_no_notion_of_correct_is_never_called_accuracy(browser, show, tmp_path, logged, difference):
    metrics = [evaluation(0, accuracy=0, reward=0.1), evaluation(2, accuracy=0, reward=0.3, **logged) | STEPS[1]]
    show(write_run(tmp_path / "run", metrics, reward=["own.py:score"]))
    browser.find("#more summary").click()
    browser.wait_until(lambda: browser.texts("#more h3"))
    assert browser.texts("#charts h3")[1] == "Mean reward on sums"
    assert facts(browser).items() >= {("Before", "0.1"), ("After, at step 2", "0.3"), difference}
    assert "accuracy" not in browser.texts("main")[0].lower()


def test_the_time_chart_counts_evaluation(browser, show, tmp_path):
    times = {"time/rollout": 2, "time/reward": 0.5, "time/update": 1, "time/step": 4}
    metrics = [{"step": 0, "time/eval": 6}, {"step": 1} | times, {"step": 2, "time/eval": 6} | times]
    show(write_run(tmp_path / "run", metrics))
    parts = [" ".join(text.split()) for text in browser.texts("#time li")]
    assert parts == [
        "rollout 2 s, 20%",
        "reward 0.5 s, 5%",
        "update 1 s, 10%",
        "evaluation 6 s, 60%",
        "other 0.5 s, 5%",
    ]
    evaluation_width = browser.find(".bar :nth-child(4)").rect["width"]
    assert evaluation_width == pytest.approx(0.6 * browser.find(".bar").rect["width"], abs=1)


def test_a_point_that_stands_for_several_steps_says_so(browser, show, tmp_path):
    metrics = [{"step": step, "reward/mean": step % 5, "mismatch/max_abs": step % 5} for step in range(1, 2001)]
    show(write_run(tmp_path / "run", metrics))
    assert browser.texts(".reading") == [
        "2, the mean of steps 1,996 to 2,000",
        "4, the largest of steps 1,996 to 2,000",
    ]


CUT_OFF = """
    const cutOff = (node) =>
        node.getBoundingClientRect().right > document.documentElement.clientWidth ||
        (node.clientWidth > 0 && node.scrollWidth > node.clientWidth + 1);
    const shown = [...document.querySelectorAll("main, main *:not(select, option)")].filter((n) => n.checkVisibility());
    return shown.filter(cutOff).map((node) => node.outerHTML.slice(0, 80));
"""


@pytest.mark.parametrize("width", [320, 500, 700])
def test_nothing_is_cut_off_on_a_narrow_screen(browser, show, tmp_path, width):
    names = [f"{'qwen3_30b_a3b_base_w4a16_' * 4}seed{seed}" for seed in range(2)]
    metrics = [BEFORE, STEPS[0], AFTER | STEPS[1] | evaluation(2, "long" * 30, accuracy=0.5)]
    rows = [rollout(1, prompt="p" * 300, answer="a" * 300, response="r" * 300, set="long" * 30)]
    runs = [write_run(tmp_path / name, metrics, rows, rows, model=name) for name in names]
    show(*runs, width=width)
    browser.find("#settings summary").click()
    assert browser.run(CUT_OFF) == []
    for selector in ("#summary h2", "#charts > :first-child button"):
        assert browser.texts(selector) == names
    assert browser.run(
        "return [...document.querySelectorAll('select')].every((s) => s.getBoundingClientRect().right <= innerWidth)"
    )


def test_a_reference_keeps_its_line_breaks(browser, show, tmp_path):
    show(write_run(tmp_path / "run", REWARDS, [rollout(1, answer="def f():\n    return 1")]))
    assert browser.texts(".answer") == ["Reference answer: def f():\n    return 1"]


def test_every_chart_and_control_works_by_keyboard(browser, show, tmp_path):
    show(write_run(tmp_path / "run", STEPS, right_and_wrong(1)), width=320)
    browser.press(Keys.TAB)
    readings = []
    for key in (Keys.LEFT, Keys.HOME, Keys.LEFT, Keys.RIGHT, Keys.END):
        browser.press(key)
        readings.append(browser.texts(".reading")[0])
    assert readings == ["0.5 at step 2", "0.25 at step 1", "0.25 at step 1", "0.5 at step 2", "0.75 at step 3"]

    reached = ["Reward"]
    while reached[-1] != "filter" and len(reached) < 30:
        browser.press(Keys.TAB)
        reached.append(browser.run("const n = document.activeElement; return n.ariaLabel || n.id || n.innerText"))
    assert set(reached) >= {*browser.texts("#charts .card:has(canvas) h3"), "time", "Other metrics", "step", "filter"}
    browser.press(Keys.DOWN)
    assert browser.texts(".text") == ["no 1"]
    browser.press(Keys.DOWN)
    assert browser.texts(".text") == ["yes 1"]


def test_the_pointer_reads_a_chart_and_the_legend_hides_a_line(browser, show, tmp_path):
    show(write_run(tmp_path / "a", REWARDS), write_run(tmp_path / "b", REWARDS[1:]))
    canvas = browser.find("canvas")
    ActionChains(browser.driver, duration=0).move_to_element_with_offset(canvas, -60, 0).perform()
    assert browser.texts(".reading") == ["0.25 at step 1", "0.5 at step 2"]
    browser.find(".legend button").send_keys(Keys.ENTER)
    assert browser.run("return [0, 1].map((line) => Chart.instances[0].isDatasetVisible(line))") == [False, True]


def test_charts_follow_a_switch_to_dark_mode(browser, show, tmp_path):
    def picture():
        return browser.run("return document.querySelector('canvas').toDataURL()")

    show(write_run(tmp_path / "run", REWARDS))
    light = picture()
    browser.set_theme("dark")
    browser.wait_until(lambda: picture() != light)
    switched = picture()
    browser.driver.refresh()
    assert switched == picture()


def test_an_episode_is_shown_turn_by_turn_as_text(browser, show, tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "<b>"}}}
    messages = [
        {"role": "user", "content": "Find it. You are in a hall."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "look", "content": HOSTILE},
        {"role": "assistant", "content": "Found."},
    ]
    episode = {"prompt": "Find it.", "messages": messages, "prompt_messages": 1, "failure": HOSTILE}
    show(write_run(tmp_path / "run", REWARDS, [rollout(1, **episode)]))
    assert browser.texts(".turn span") == ["user", "call", "result", "assistant"]
    assert browser.texts(".turn .text") == [messages[0]["content"], 'look({"at": "<b>"})', HOSTILE, "Found."]
    assert browser.texts(".response .extras.bad") == [f"The episode failed. {HOSTILE}"]
    assert browser.run("return window.ran") is None


def test_a_supervised_run_shows_its_losses_and_nothing_of_sampling(browser, show, tmp_path):
    rows = [evaluation(0, loss=2.5), evaluation(1, loss=1.5) | {"loss": 2.0, "tokens/trained": 7}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "config.toml").write_text('objective = "sft"')
    show(str(tmp_path))
    assert browser.texts("#charts h3") == ["Loss", "Loss on sums"]
    assert facts(browser)["Before"] == "2.5" and facts(browser, "#summary")["Tokens trained"] == "7"
    assert "Training reward" not in facts(browser, "#summary")
    assert not browser.driver.find_element("id", "controls").is_displayed()
