import csv
import json

import pandas as pd
import pytest
import tiny

import circutils as cu
from circutils.io.tables import read_csv, write_csv

HEADER = ["clean", "corrupt", "answer", "distractor"]
ROWS = [
    ['Well, he said; "hi" ', "Größe\n北京", " Paris", "007"],
    ["=1+1", "a\tb", "NA", "None"],
    ["1", "2.50", "True", '["x", "y"]'],
]
EXPECTED = [*ROWS[:2], ["1", "2.50", "True", ("x", "y")]]


def save(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [[" Clean", "CORRUPTED ", "Answer", "distractor"], *ROWS],
        [["My pairs, second try"], [], HEADER, ROWS[0], [], [""] * 4, *ROWS[1:], [" "]],
        [["", *HEADER, ""], *([i, *row, ""] for i, row in enumerate(ROWS))],
    ],
)
def test_files_as_people_save_them(tmp_path, rows, delimiter):
    path = save(tmp_path / "pairs.CSV", rows, "utf-8-sig", delimiter=delimiter)
    assert cu.read_pairs(path).to_numpy().tolist() == EXPECTED


def test_every_format_gives_the_same_pairs(tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    records = frame.to_dict("records")
    (tmp_path / "p.json").write_text(json.dumps(records).replace('"2.50"', "2.50"))
    (tmp_path / "p.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    with pd.ExcelWriter(tmp_path / "p.xlsx") as book:
        pd.DataFrame({"notes": ["first sheet"]}).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="pairs", startrow=2)
        book.sheets["pairs"]["B5"].data_type = "s"
    for source in (frame, records, cu.read_pairs(frame), *tmp_path.iterdir()):
        assert cu.read_pairs(source).to_numpy().tolist() == EXPECTED, source


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"clean;answer\na;b\n", r"no 'corrupt' column \(it has: clean, answer\)"),
        (b"", "no 'clean' column"),
        (b"clean,corrupt\n", "no rows"),
        (b"clean,corrupt\na,b\nWell, yes,no\n", "Row 3 .* more cells"),
        (b'clean,corrupt\n"a,b\nc,d\n', "check its quotes"),
        (b"clean,corrupt\na,b\n,c\n", "column clean is empty in rows 1"),
        (b"clean,corrupt,Clean\na,b,c\n", "two 'clean' columns"),
        ("clean,corrupt\né,b\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "p.csv").write_bytes(content)
    with pytest.raises(cu.InputError, match=message):
        cu.read_pairs(tmp_path / "p.csv")


def test_oversized_input_is_refused(monkeypatch):
    monkeypatch.setattr("circutils.io.tables.MAX_ROWS", 4)
    with pytest.raises(cu.InputError, match="more than 4 rows"):
        cu.read_pairs(tiny.pairs(5))


@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_mirror_images_together(seed):
    rows = tiny.pairs(10)
    first, second = cu.split_pairs(
        rows + [r | {"clean": r["corrupt"], "corrupt": r["clean"]} for r in rows], seed=seed
    )
    assert len(first) == len(second) == 10 and set(first.clean) == set(first.corrupt)
    assert not set(first.clean) & set(second.clean)


def test_written_text_is_never_a_formula_and_reads_back(tmp_path):
    table = pd.DataFrame({"text": ["=1+1", "@x", "-a", "+b", "'=quoted", "plain", "NA"], "number": -1.5})
    write_csv(table, tmp_path / "t.csv")
    assert not any(line[0] in "=@+-" for line in (tmp_path / "t.csv").read_text().splitlines())
    assert read_csv(tmp_path / "t.csv").to_dict() == table.to_dict()


@pytest.mark.parametrize("seed", range(5))
def test_a_split_by_group_keeps_groups_and_mirror_images_together(seed):
    rows = [row | {"group": f"g{i % 5}"} for i, row in enumerate(tiny.pairs(20))]
    rows.append(rows[0] | {"clean": rows[0]["corrupt"], "corrupt": rows[0]["clean"], "group": "g1"})
    first, second = (set(side.group) for side in cu.split_pairs(rows, by_group=True, seed=seed))
    assert not first & second and ("g0" in first) == ("g1" in first)
