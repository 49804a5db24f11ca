"""Every reader of users' files, on the ways that people save them: the clean result, or the cause."""

import csv
import datetime
import json
import zipfile
from functools import partial

import openpyxl
import pandas as pd
import pytest
import tiny

import circutils as cu
from circutils.io import tables
from circutils.io.pairs import as_messages, read_prompts

TEXTS = [
    "007",
    "NA",
    "None",
    "True",
    "1",
    "2.50",
    "=1+1",
    "<script>$x$",
    "../x",
    "Größe 北京 مرحبا",
    'a, "b"; c\nd',
]
SPACED = [" Paris", "is "]
EDGES = ["input->a0.h1<q>", "a0.h1->m2", "m2->logits"]


def table_of(read, columns, texts):
    """A reader that gives rows, with a header and rows in which every text stands in every column."""
    rows = [[texts[(i + j) % len(texts)] for j in range(len(columns))] for i in range(len(texts))]
    return lambda path, model: read(path)[columns].to_numpy().tolist(), columns, rows


def read_facts(path):
    return cu.datasets.read_facts(path).assign(answer=lambda facts: facts.answer.map("|".join))


def read_contrastive(path):
    return cu.read_contrastive(path).assign(contrastive=lambda items: items.contrastive.map("|".join))


READERS = {
    "pairs": table_of(cu.read_pairs, ["clean", "corrupt", "answer", "distractor", "note"], TEXTS + SPACED),
    "prompts": table_of(read_prompts, ["clean"], TEXTS + SPACED),
    "labelled": table_of(cu.read_labelled, ["text", "label"], TEXTS),
    "facts": table_of(read_facts, ["prompt", "answer", "distractor", "domain"], TEXTS),
    "contrastive": table_of(
        read_contrastive, ["source", "reference", "contrastive", "antecedent"], TEXTS[:-1]
    ),
    "circuit": (
        lambda path, model: [[e] for e in cu.read_circuit(model, path)],
        ["edge"],
        [[e] for e in EDGES],
    ),
}


def text(path, rows, encoding="utf-8", suffix=".csv", above="", **dialect):
    with (path := path.with_suffix(suffix)).open("w", encoding=encoding, newline="") as file:
        file.write(above)
        csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return path


def crlf(path, rows):
    path = text(path, rows)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    return path


def xlsx(path, rows, typed=None):
    """`typed` maps a text to the value and number format that a spreadsheet makes of it."""
    book = openpyxl.Workbook()
    book.active["A1"] = "Notes come first"
    sheet = book.create_sheet()
    sheet["A1"] = "My title"
    for y, row in enumerate(rows, 3):
        for x, value in enumerate(row, 2):
            cell = sheet.cell(y, x, value)
            cell.data_type = "s"
            if value in (typed or {}):
                cell.value, cell.number_format = typed[value]
    book.save(path := path.with_suffix(".xlsx"))
    return path


def records(path, rows, suffix):
    objects = [json.dumps(dict(zip(rows[0], row, strict=True)), ensure_ascii=False) for row in rows[1:]]
    content = f"[{','.join(objects)}]" if suffix == ".json" else "\r\n\r\n".join(objects)
    content = content.replace('"2.50"', "2.50").replace('"True"', "true")
    (path := path.with_suffix(suffix)).write_text(content, encoding="utf-8-sig", newline="")
    return path


TYPED = {"007": (7, "000"), "True": (True, "General"), "1": (1, "General"), "2.50": (2.5, "0.00")}
WAYS = {
    "clean": text,
    "semicolons and a BOM": partial(text, encoding="utf-8-sig", delimiter=";"),
    "tabs": partial(text, suffix=".TSV", delimiter="\t"),
    "Excel's separator line": partial(text, above="sep=;\n", delimiter=";"),
    "all quoted": partial(text, quoting=csv.QUOTE_ALL),
    "CRLF": crlf,
    "header case": lambda path, rows: text(path, [[f"{name.upper()} " for name in rows[0]], *rows[1:]]),
    "empty rows": lambda path, rows: text(path, [[], *rows[:2], [], [""] * 3, *rows[2:], [" "]]),
    "a title": partial(text, above='"Final" data, second try\n\n'),
    "an index and more columns": lambda path, rows: text(
        path, [["", *rows[0], "score", ""], *([i, *row, 0.1, ""] for i, row in enumerate(rows[1:]))]
    ),
    "xlsx": xlsx,
    "xlsx with numbers and booleans": partial(xlsx, typed=TYPED),
}


@pytest.fixture(scope="module")
def model(tokenizer):
    return cu.load_model(tiny.module("llama", len(tokenizer)), tokenizer=tokenizer)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reader", READERS)
def test_each_way_of_saving_gives_the_clean_result(reader, way, model, tmp_path):
    read, header, rows = READERS[reader]
    assert read(WAYS[way](tmp_path / "mine", [header, *rows]), model) == rows


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize("reader", ["pairs", "labelled", "facts"])
def test_json_keeps_numbers_as_written(reader, suffix, tmp_path):
    read, header, rows = READERS[reader]
    found = read(records(tmp_path / "mine", [header, *rows], suffix), None)
    assert [row[:4] for row in found] == [row[:4] for row in rows]  # a column of one's own keeps its booleans


def write(path, suffix, content):
    (path := path.with_suffix(suffix)).write_bytes(content)
    return path


def other_zip(path, rows):
    with zipfile.ZipFile(path := path.with_suffix(".xlsx"), "w") as archive:
        archive.writestr("content.xml", "<a/>")
    return path


FAULTS = {
    "encoding is unclear": lambda path, rows: write(path, ".csv", "déjà vu, à côté".encode() + b"\xe9"),
    "no file": lambda path, rows: path.with_suffix(".csv"),
    "not a valid xlsx": lambda path, rows: text(path, rows, suffix=".xlsx"),
    "is not a valid xlsx": other_zip,
    "not valid JSON": lambda path, rows: write(path, ".json", b"[{"),
    "larger than": lambda path, rows: text(path, rows * 2000),
    "MB unpacked": lambda path, rows: xlsx(path, [*rows, *([f"{i}" * 30_000] for i in range(2))]),
}


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_cannot_be_read_names_the_cause(reader, cause, model, tmp_path, monkeypatch):
    for module in ("io.text", "io.tables", "results.circuit_files"):
        monkeypatch.setattr(f"circutils.{module}.MAX_BYTES", 50_000)
    read, header, rows = READERS[reader]
    with pytest.raises(cu.InputError, match=cause):
        read(FAULTS[cause](tmp_path / "mine", [header, *rows]), model)


@pytest.mark.parametrize("reader", ["pairs", "prompts", "labelled", "facts"])
def test_gaps_missing_columns_and_too_many_rows_are_named(reader, tmp_path, monkeypatch):
    (read, header, rows), path = READERS[reader], tmp_path / "mine"
    gap = [[*header, "more"], [*rows[0], "x"], [" ", *rows[1][1:], "x"]]
    with pytest.raises(cu.InputError, match=f"column {header[0]} is empty in rows 1 "):
        read(text(path, gap), None)
    assert len(cu.read_table(text(path, gap), header, gaps=True)) == 2
    with pytest.raises(cu.InputError, match=rf"no '{header[0]}' column \(it has: other"):
        read(text(path, [["other", *header[1:]], *rows], above="A title\n" * (len(header) > 1)), None)
    monkeypatch.setattr(tables, "MAX_ROWS", len(rows))
    assert read(text(path, [header, *rows, *[[""] * 2] * 9]), None) == rows
    with pytest.raises(cu.InputError, match=f"more than {len(rows)} rows"):  # before it meets the bad row
        read(text(path, [header, *rows, *rows * 5, ["x"] * 9]), None)


@pytest.mark.parametrize(
    ("value", "form", "cause"),
    [
        (datetime.date(2025, 1, 2), "d/m", "a date or time"),
        (5, "$#,##0", "a number in the format"),
        ("#NAME?", "General", "an error"),
        ("=1+1", "General", "a formula without a result"),
    ],
)
def test_what_a_spreadsheet_has_altered_is_refused_unless_it_is_never_read(tmp_path, value, form, cause):
    header, typed = ["clean", "corrupt", "answer", "note"], {"x": (value, form), "50%": (0.5, "0%")}
    with pytest.raises(cu.InputError, match=f"cell D4 is {cause}"):
        cu.read_pairs(xlsx(tmp_path / "mine", [header, ["a", "b", "x", "c"]], typed))
    assert cu.read_pairs(xlsx(tmp_path / "mine", [header, ["a", "b", "50%", "x"]], typed)).answer[0] == "50%"


def test_a_broken_line_of_jsonl_is_named_and_a_long_first_row_is_read(tmp_path):
    with pytest.raises(cu.InputError, match="line 3 column"):
        read_prompts(write(tmp_path / "mine", ".jsonl", b'{"clean": "a"}\n\n{"clean": b}\n'))
    csv.field_size_limit(131_072)  # as in a new process
    assert (
        len(read_prompts(write(tmp_path / "mine", ".csv", b"clean\n" + b"a" * 200_000)).clean[0]) == 200_000
    )


def test_alternatives_and_messages_survive_saving_with_pandas(tmp_path):
    messages = [{"role": "user", "content": "It's é"}]
    rows = [{"clean": messages, "corrupt": "b", "answer": ["007", "it's"], "distractor": "('a')"}]
    expected = cu.read_pairs(rows)
    assert (expected.answer[0], expected.distractor[0]) == (("007", "it's"), "('a')")
    for table in (pd.DataFrame(rows), expected):
        table.to_csv(tmp_path / "mine.csv")
        found = cu.read_pairs(tmp_path / "mine.csv")
        assert found.answer[0] == expected.answer[0] and as_messages(found.clean[0]) == messages


def test_a_score_is_never_taken_for_a_head(model, tmp_path):
    path = tmp_path / "mine"
    for rows in (
        [["Head", "Score"], ["a0.h1", "0.2"], ["2.3", "1.1", ""]],
        [["0.1", "2.3"]],
        [["My circuit", "second try"], ["0.1"], ["L2H3"]],
    ):
        assert cu.read_circuit(model, text(path, rows)).nodes == ["a0.h1", "m0", "m1", "a2.h3", "m2"]
    for rows in ([["a0.h1", "0.2"], ["a2.h3", "1.1"]], [["which", "effect"], ["0.1", "0.2"], ["2.3", "1.1"]]):
        with pytest.raises(cu.InputError, match="scores beside its names"):
            cu.read_circuit(model, text(path, rows))
    with pytest.raises(cu.InputError, match="give heads as text"):
        cu.read_circuit(model, xlsx(path, [["1.10"]], {"1.10": (1.1, "General")}))


@pytest.mark.parametrize(
    "value", [*TEXTS, *SPACED, "-1", "1e5", "inf", "nan", " 42", " ", "a\rb", "'=1", "-a"]
)
def test_text_stays_text_in_saved_tables_and_resumed_steps(value, tmp_path, monkeypatch):
    monkeypatch.setattr("circutils.running.resuming.cache", lambda: tmp_path / "cache")
    report = cu.Report("study", {"In": ['# Defaults\nout = ""'], "out": str(tmp_path / "run")})
    table = pd.DataFrame({value: [value] * 2, "number": [7, 8], "share": [0.25, 1e-9], "flag": [True, False]})
    resumed = report.resumable()(lambda: table.assign(share=table.share / 3))()
    assert resumed.equals(table.assign(share=table.share / 3))
    report.table("mine", table)
    report.finish(cu.Claims())
    assert cu.read_runs([tmp_path], "mine").drop(columns="run").equals(table)
