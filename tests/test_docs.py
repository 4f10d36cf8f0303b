"""Runs the examples of README.md and docs/, page by page and in order, each page in a folder of its own.

- A ```python block is executed, unless it is only a function's signature. A page's blocks share their variables.
- In any other block, each line that starts with `qarl` or `$ qarl` is run, and must exit 0. A synopsis, which has a
  placeholder such as MODEL or [flags], is not. Nor is a command for a GPU.
- A block with `title="NAME"` after its language is saved as that file.
- A block after a comment `<!-- not run: why -->` is left out.

Every hub model is a tiny one, every run is cut short, and a hub data set or a reader's own file is a few sums.
`examples/` is at hand, and a `runs/NAME` that the page does not train is a finished LoRA run.
"""

import ast
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from episodes import agents
from markdown_it import MarkdownIt
from training.runs import HELD_OUT, metrics, train

import qarl
from qarl.cli import main
from qarl.data import loading as data
from qarl.data import sources
from qarl.data.readers.formats import has_file_suffix
from qarl.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MOST = {"steps": 1, "epochs": 0.1, "prompts_per_step": 2, "samples_per_prompt": 4, "updates_per_step": 2}
MOST |= {"max_new_tokens": 8, "overlong_tokens": 4, "max_problems": 2, "group_size": 32}
PLACEHOLDER = re.compile(r"[A-Z]+(\.\.\.|/.*)?|\[.*|\{.*,.*\}|\.\.\.")


def examples(page):
    """Each example as (kind, text): "python", "command", or the name of a file to save."""
    tokens = MarkdownIt().parse(page.read_text())
    for index, block in enumerate(tokens):
        if block.type not in ("fence", "code_block") or (index and "<!-- not run" in tokens[index - 1].content):
            continue
        if title := re.search(r'title="(.+)"', block.info):
            yield title[1], block.content
        elif block.info == "python":
            yield from [] if is_signature(block.content) else [("python", block.content)]
        else:
            pattern = r"^\$ qarl (.*)" if block.content.startswith("$ ") else r"^(?:\.venv/bin/)?qarl (.*)"
            for line in re.findall(pattern, block.content.replace("\\\n", " "), re.MULTILINE):
                if "--device cuda" not in line and not any(map(PLACEHOLDER.fullmatch, words(line))):
                    yield "command", line


def runs_assumed(page):
    """The run folders that the examples read before any of them has made one."""
    code = "\n".join(text for _, text in examples(page))
    code = re.sub(r"^train ([\w-]+)\b(?!.*--out)|train\(.([\w-]+).\)", r"out runs/\1\2", code, flags=re.MULTILINE)
    first_mentions = {run: made for made, run in reversed(re.findall(r"(out\W+)?(runs/[\w-]+)", code))}
    return [run for run, made in first_mentions.items() if not made]


def words(line):
    return shlex.split(re.split(r" [|>] ", line)[0], comments=True)


def is_signature(code):
    def parses(text):
        try:
            return bool(ast.parse(text))
        except SyntaxError:
            return False

    return not parses(code) and parses(re.sub(r"^(\w+\.)*", "def ", code.strip(), count=1) + ": ...")


def is_the_readers_own(name):
    """A hub data set, or a file that the reader brings. Anything else must really be there."""
    if Path(name).exists() or name.startswith(("examples/", "runs/")):
        return False
    return has_file_suffix(name) or bool(re.fullmatch(r"[\w.-]+/[\w.-]+", name))


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    model = tiny_model(max_position_embeddings=8192)
    return train(model, tmp_path_factory.mktemp("run"), steps=1, lora_rank=2, reward="math", eval_data=HELD_OUT).path


@pytest.fixture
def stand_ins(tiny_model, tmp_path, monkeypatch):
    parse = Settings.parse.__func__

    def cut_short(cls, values):
        whole = parse(cls, values)
        limits = {name: most for name, most in MOST.items() if (getattr(whole, name, None) or 0) > most}
        return whole.model_copy(update=limits)

    def few_rows(source, held_out, named=()):
        if isinstance(source, str) and is_the_readers_own(source.partition(":")[0]):
            names = named or ["question"]
            source = [dict.fromkeys(names, row["question"]) | {"answer": "A"} for row in HELD_OUT]
        return sources.read_rows(source, held_out, named)[:4]

    def download(name, *_, **__):
        assert not name.startswith("runs/"), f"no example has made {name}"
        if "granite-4" in name:  # Its examples call tools.
            return agents.save(tmp_path / "agent", max_position_embeddings=8192)
        return tiny_model(max_position_embeddings=8192)

    monkeypatch.setattr(Settings, "parse", classmethod(cut_short))
    monkeypatch.setattr(data, "read_rows", few_rows)
    monkeypatch.setattr("qarl.model.hub.download", download)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, finished, stand_ins, capsys):
    logprobs = torch.full((2, 3), -1.0, requires_grad=True)
    variables = dict.fromkeys(["logprobs", "old_logprobs", "rollout_logprobs"], logprobs)
    variables |= {"advantages": torch.tensor([1.0, -1.0]), "mask": logprobs < 0, "qarl": qarl, "__name__": "__main__"}
    for run in runs_assumed(page):
        shutil.copytree(finished, run)
    for kind, text in examples(page):
        if kind == "python":
            exec(compile(text, page.name, "exec"), variables)
        elif kind == "command":
            assert not text.startswith("serve"), "a server never exits: mark its example as not run"
            assert exit_code(words(text)) == 0, f"qarl {text}\n{capsys.readouterr().err[-600:]}"
        else:
            Path(kind).write_text(text)


def exit_code(arguments):
    try:
        return main(arguments)
    except SystemExit as exit:  # As after --help.
        return exit.code


@pytest.mark.parametrize("source", ["arithmetc", "sums.cvs", "examples/absent.jsonl", "runs/absent/data/data.jsonl"])
def test_an_example_with_mistyped_data_fails(source, stand_ins):
    assert (exit_code(["data", "sums.csv"]), exit_code(["data", source])) == (0, 2)


def test_examples_are_told_from_other_blocks(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "    qarl data a.csv # why\n    qarl eval MODEL\n\n<!-- not run: no reason -->\n\n    qarl doctor\n\n"
        '```python\nf(a, *, b=1)\n```\n```python\nf(\n```\n```toml title="a.toml"\nlr = 1\n```\n'
    )
    assert list(examples(page)) == [("command", "data a.csv # why"), ("python", "f(\n"), ("a.toml", "lr = 1\n")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path


def test_the_page_of_settings_is_current():
    current = runpy.run_path(ROOT / "docs/make_settings.py")["render"]()
    assert (ROOT / "docs/settings.md").read_text() == current, "run: python docs/make_settings.py"


def test_the_signatures_that_editors_read_are_current():
    current = runpy.run_path(ROOT / "docs/make_signatures.py")["render"]()
    assert (ROOT / "src/qarl/__init__.pyi").read_text() == current, "run: python docs/make_signatures.py"
    assert all(f'"{name}"' in current for name in qarl.__all__)


def test_every_metric_is_documented(finished):
    page = (ROOT / "docs/runs.md").read_text()
    keys = {re.sub("held-out|math", "NAME", key) for row in metrics(finished) for key in row}
    assert {key for key in keys if f"`{key}`" not in page} == set()
