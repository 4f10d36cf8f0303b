"""Files as people save them give the same problems as clean ones, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
from contextlib import suppress

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qarl.data.loading import load_training
from qarl.data.readers import data_file
from qarl.data.rows import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_CHARACTERS
from qarl.data.settings import DataSettings
from qarl.errors import QarlError

PAIRS = [("Pad 25, please; thanks", "025"), ('Halve "one"\nat the café', "1/2"), ("Not available?", "NA")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
GRID = [["question", "answer"], *map(list, PAIRS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(grid=GRID, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(grid)
    return text.getvalue()


def workbook(formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, grid in sheets.items():
        sheet = book.create_sheet(title)
        for cells in grid:
            sheet.append(cells)
        for cell, style in (formats or {}).items():
            sheet[cell].number_format = style
    data = io.BytesIO()
    book.save(data)
    return data.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(name, content, sheet="", **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        problems = load_training(DataSettings(data=f"{folder / name}{sheet}", **settings))
        return [(problem.prompt, problem.answer) for problem in problems]

    return read


SAVED = {
    "clean.jsonl": LINES,
    "blank lines.jsonl": "\n \n" + LINES.replace("}\n", "}\r\n\r\n"),
    "joined with cat.jsonl": LINES.replace("{", "\ufeff{"),
    "key case.jsonl": LINES.replace('"question"', '"Question"', 1),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "lines without suffix": LINES,
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "examples": ROWS}),
    "by id.json": json.dumps({f"p{index}": row for index, row in enumerate(ROWS)}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in ROWS[0]}),
    "packed.JSONL.GZ": gzip.compress(LINES.encode()),
    "packed.csv.gz": gzip.compress(delimited().encode("utf-16")),
    **{f"{name}.jsonl": LINES.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    **{f"{name}.csv": delimited().encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "semicolons.csv": delimited(delimiter=";"),
    "declared.csv": "sep=^\n" + delimited(delimiter="^"),
    "comma in a name.csv": delimited([["Question (short, exact)", "answer"], *PAIRS], delimiter=";"),
    "padded.csv": delimited().replace("question,", "question,   ").replace(",NA", ",   NA"),
    "no header.tsv": delimited(PAIRS, delimiter="\t"),
    "no header.csv": delimited([(number, *pair) for number, pair in enumerate(PAIRS)]),
    "no header.xlsx": workbook(Sheet=PAIRS),
    "commas between rows.jsonl": LINES.replace("}\n", "},\n"),
    "tabs.txt": delimited(delimiter="\t"),
    "old mac.tsv": delimited(delimiter="\t").replace("\r\n", "\r"),
    "header styling.csv": delimited([[" Question Text ", "FINAL ANSWER (exact)"], *PAIRS]),
    "title.csv": "Math problems, week 3\nAuthor;Kim\n\n" + delimited(delimiter=";"),
    "gaps.csv": delimited([GRID[0], [], ["", ""], *PAIRS, [" ", ""]]),
    "header again.csv": delimited([*GRID[:2], GRID[0], *GRID[2:]]),
    "total.csv": delimited([*GRID, ["Total", "3"]]),
    "margins.csv": delimited([["", *cells, ""] for cells in GRID]),
    "clean.parquet": parquet(ROWS),
    "clean.xlsx": workbook(Sheet=GRID),
    "laid out.xlsx": workbook(Notes=[["Read me"], ["first"]], Set=[["Problems"], [], *([None, *row] for row in GRID)]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_problems(read, name):
    assert read(name, SAVED[name]) == PAIRS


GOOD = '{"question": "q", "answer": "1"}\n'
BROKEN = {
    "unclosed.jsonl": (GOOD + GOOD[:-2] + "\n" + GOOD, "line 2: .*not valid JSON"),
    "latex.jsonl": (GOOD * 2 + r'{"question": "\sqrt 4"}', r"line 3: .*escape"),
    "scalar.jsonl": (GOOD + "7\n", "line 2: .*named columns"),
    "fence.jsonl": ("```json\n" + GOOD, "line 1: .*Markdown"),
    "surrogate.jsonl": (GOOD + r'{"question": "\ud83d"}', "line 2: .*surrogate"),
    "digits.jsonl": (GOOD + '{"answer": ' + "9" * 5000 + "}", "line 2: .*digits"),
    "cut short.json": ("[\n" + GOOD, "cut short"),
    "one bad byte.jsonl": (LINES.encode() + b'{"question": "\xe9"}', "line 4: .*UTF-8"),
    "cyrillic.csv": ("question,answer\nСколько?,1".encode("cp1251"), "line 2: .*UTF-8"),
    "unquoted.csv": ('question,answer\n"two\nlines",1\nAdd 1, 2,3\n', "line 4: .*3 cells"),
    "unclosed.csv": ('question,answer\nfine,1\n"open,2\nnext,3\n', "line 3: .*not closed"),
    "twice.csv": ("question,answer,answer\nq,1,2\n", "two columns are named answer"),
    "late header.csv": ("a note\n" * 60 + delimited(delimiter=";"), "line 61 .*limit is the first 50 rows"),
    "late header.xlsx": (workbook(Sheet=[["a note"]] * 60 + GRID), "row 61 .*limit is the first 50 rows"),
    "empty.csv": ("", "no rows"),
    "header only.csv": ("question,answer\n", "no rows"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "damaged gzip"),
    "cut.parquet": (parquet(ROWS)[:-9], "not a readable Parquet"),
    "cut.xlsx": (workbook(Sheet=GRID)[:-90], "not a readable workbook"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(50), "Save it as plain .xlsx"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "date.xlsx": (workbook(Sheet=[GRID[0], ["Halve 1", datetime.date(2024, 1, 2)]]), "row 2: .*as text"),
    "two sheets.xlsx": (workbook(Train=GRID, Test=GRID), "Train, Test"),
    "long.jsonl": (GOOD + json.dumps({"question": "x" * MAX_ROW_CHARACTERS + "x"}), "line 2: .*limit"),
    "long.csv": ("question,answer\n" + "x" * MAX_ROW_CHARACTERS + "x,1", "line 2: .*limit"),
    "long.parquet": (parquet([{"question": "x" * MAX_ROW_CHARACTERS + "x"}]), "row 1: .*limit"),
    "deep.jsonl": (GOOD + '{"a":' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "line 2: .*nested"),
    "bottomless.jsonl": (GOOD + '{"a":' + "[" * 10**6, "line 2: .*nested"),
    "wide.csv": (delimited([["question", *range(MAX_COLUMNS)], ["q"]]), "line 1: .*columns"),
    "wide.jsonl": (json.dumps(dict.fromkeys(range(MAX_COLUMNS + 1), 0)), "line 1: .*columns"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_cause_and_place(read, name):
    content, message = BROKEN[name]
    with pytest.raises(QarlError, match=message):
        read(name, content)


def test_a_row_just_within_the_limits_is_read(read):
    question = "x" * (MAX_ROW_CHARACTERS - 100)
    nested = json.loads("[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1))
    assert read("a.jsonl", json.dumps({"question": question, "answer": 1, "more": nested})) == [(question, "1")]
    assert read("a.csv", f"question,answer\n{question},1") == [(question, "1")]


@pytest.mark.parametrize("name", ["big.jsonl", "big.jsonl.gz", "big.xlsx"])
def test_the_file_limit_counts_unpacked_bytes(read, monkeypatch, name):
    monkeypatch.setattr(data_file, "MAX_FILE_BYTES", 20_000)
    lines = LINES.encode() * 200
    content = {"big.jsonl": lines, "big.jsonl.gz": gzip.compress(lines), "big.xlsx": workbook(Sheet=GRID * 100)}
    with pytest.raises(QarlError, match="limit"):
        read(name, content[name])


def test_spreadsheet_numbers_are_read_as_they_were_typed(read):
    cells = [27, 0.1 + 0.2, 25, 0.07, 1 / 3, 1e-7, "#DIV/0!"]
    book = workbook({"B4": "000", "B5": "0%", "B6": "# ?/?"}, Sheet=[GRID[0], *(["q?", cell] for cell in cells)])
    assert [answer for _, answer in read("a.xlsx", book)] == ["27", "0.3", "025", "7%", "1/3", "0.0000001"]


def test_a_sheet_can_be_named(read):
    assert read("a.xlsx", workbook(Train=GRID[:2], Test=GRID), sheet=":test") == PAIRS


def test_named_columns_find_the_header_under_a_title(read):
    text = "Questions;\n" + delimited([["Frage", "Lösung"], *PAIRS], delimiter=";")
    assert read("a.csv", text, prompt_column="frage", answer_column="Lösung") == PAIRS


@pytest.mark.parametrize("cell", ["A", "A?", "(a)", "q.", " Q ", "a word", "The A", "A string"])
def test_a_lone_letter_in_a_row_does_not_make_it_the_header(read, cell):
    with pytest.raises(QarlError, match=r"it has: q1, res"):
        read("odd.csv", f"q1,res\n{cell},2\n")


def test_tabs_without_quoting_keep_their_quotation_marks(read):
    assert read("a.tsv", 'question\tanswer\n"One" plus one?\t2\n') == [('"One" plus one?', "2")]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "question;answer\nHalve 1;0,5\n", "line 2: the answer 0,5 is kept as written"),
        ("a.csv", 'question,answer\nHalve 2400,"1,200"\nHalve 1,"0,5"\n', "line 3: the answer 0,5 is kept"),
        ("a.xlsx", workbook(Sheet=[GRID[0], ["Halve 1", "0,5"]]), "row 2: the answer 0,5 is kept"),
        ("a.xlsx", workbook({"B2": "0.00"}, Sheet=[GRID[0], ["q?", 10 / 3]]), "row 2: the cell shows 3.33,"),
        ("a.xlsx", workbook({"B2": "#,##0"}, Sheet=[GRID[0], ["q?", 2.7]]), "row 2: the cell shows 3,"),
        ("a.xlsx", workbook({"B2": "0.0%"}, Sheet=[GRID[0], ["q?", 1 / 3]]), "row 2: the cell shows 33.3%,"),
        ("a.csv", "id,question,answer,level\nHalve 2,1,3\n", "line 2 has fewer cells"),
        ("a.jsonl", GOOD + r'{"question": "\frac12?", "answer": 1}', "line 2: LaTeX has lost a backslash"),
    ],
    ids=lambda value: "workbook" if isinstance(value, bytes) else None,
)
def test_a_doubtful_row_is_pointed_out(read, caplog, name, content, warning):
    read(name, content)
    assert warning in caplog.text


def test_a_format_that_hides_no_digit_gets_no_warning(read, caplog):
    read("a.xlsx", workbook({"B2": "0.00", "B3": "0%"}, Sheet=[GRID[0], ["q?", 2.5], ["r?", 0.07], ["s?", 1 / 3]]))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        *((error, "formula") for error in ("#N/A", "#DIV/0!", "#NAME?", "#WERT!", "Err:502")),
        *((date, "a date") for date in ("02-Jan", "4-Mar", "Jan-32", "02. Mai")),
        *((hashes, "too narrow") for hashes in ("###", "########")),
    ],
)
def test_an_answer_that_a_spreadsheet_spoiled_is_skipped_and_its_cause_named(read, caplog, cell, cause):
    assert read("a.csv", delimited([*GRID, ["Halve 1", cell]])) == PAIRS
    assert f"line 6: the answer {cell} is" in caplog.text
    assert cause in caplog.text


def test_code_keeps_its_indentation_but_a_space_after_a_comma_is_style(read):
    text = 'id,question,answer\n1,    return x,1\n2, Why?,2\n3,  "Add 1, 2",3\n'
    assert read("a.csv", text) == [("    return x", "1"), ("Why?", "2"), ("Add 1, 2", "3")]


def test_a_table_inside_a_problem_is_not_taken_for_the_header(read):
    question = "Go on:\n| Input | Output |\n| 1 | 2 |"
    assert read("a.csv", delimited([["prompt", "label"], [question, 3]], delimiter=";")) == [(question, "3")]


def test_columns_without_a_header_are_named_by_number(read):
    text = "What is 2 + 3?\tAdd them to get five.\t5\n"
    with pytest.raises(QarlError, match="it has: column 1, column 2, column 3"):
        read("a.tsv", text)
    assert read("a.tsv", text, prompt_column="column 1", answer_column="column 3") == [("What is 2 + 3?", "5")]


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=20).map(lambda text: f"<{text}>")


@given(st.lists(CELL, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_any_text_survives_a_table(read, questions, separator, encoding):
    pairs = [(f"x1 {question}", "007") for question in questions]
    assert read("a.csv", delimited([GRID[0], *pairs], delimiter=separator).encode(encoding)) == pairs


@given(st.sampled_from(sorted(SAVED)), st.integers(0, 10**6), st.binary(max_size=3))
def test_a_damaged_file_gives_problems_or_a_message_and_never_a_traceback(read, name, position, junk):
    content = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    position %= len(content)
    with suppress(QarlError):
        assert all(
            prompt and answer for prompt, answer in read(name, content[:position] + junk + content[position + 2 :])
        )


@pytest.mark.parametrize("separator", ",;\t|")
def test_commas_in_the_prose_of_a_file_without_a_header_separate_nothing(read, separator):
    pairs = [("Kim has 3, Al has 4. Sum?", "7"), ("Add 1, 2", "3")]
    assert read("a.txt", delimited(pairs, delimiter=separator)) == pairs


def test_a_first_row_that_could_be_a_header_is_a_problem_when_columns_are_given_by_number(read):
    text = "France,Paris\nPeru,Lima\n"
    with pytest.raises(QarlError, match="'column 1'"):
        read("a.csv", text)
    assert read("a.csv", text, prompt_column="column 1") == [("France", "Paris"), ("Peru", "Lima")]
    assert read("a.csv", ",answer\nAdd 1 + 2,3\n", prompt_column="column 1") == [("Add 1 + 2", "3")]
