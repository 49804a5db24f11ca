"""Files from spreadsheets and from other tools give the right numbers, or a message that names the cause."""

import json
from pathlib import Path

import pandas as pd
import pytest

import circutils as cu

CASES = Path(__file__).parents[1] / "samples" / "cases"
NAMES = {
    "clean_prefix": "clean",
    "patch_prefix": "corrupt",
    "clean_answer": "answer",
    "patch_answer": "distractor",
}


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("trailing_space.csv", None),
        ("ids.csv", None),
        ("ids.csv", {"correct_idx": "answer", "incorrect_idx": "distractor"}),
        ("wrapped.json", None),
        ("lines.json", NAMES),
    ],
)
def test_one_pair_scores_the_same_however_it_was_saved(name, columns, distilgpt2, tmp_path):
    pairs = cu.read_pairs(CASES / name, columns=columns)
    pairs.to_csv(tmp_path / "again.csv")
    for source in (pairs, tmp_path / "again.csv"):
        assert cu.measure(distilgpt2, source).mean() == pytest.approx(4.582, abs=1e-3)


def test_a_literal_answer_keeps_its_stray_space(distilgpt2):
    pairs = cu.read_pairs(CASES / "trailing_space.csv", literal=True)
    assert cu.preflight(distilgpt2, pairs).answer[0].endswith("| '")


def test_unknown_names_are_refused_with_the_way_to_map_them():
    with pytest.raises(cu.InputError, match=r"clean_prefix.*columns="):
        cu.read_pairs(CASES / "lines.json")
    with pytest.raises(cu.InputError, match="no 'answer' column"):
        cu.read_pairs(
            CASES / "lines.json",
            columns={"clean_prefix": "clean", "patch_prefix": "corrupt", "anwser": "answer"},
        )


@pytest.mark.parametrize("name", ["excel_windows.csv", "excel_unicode.txt"])
def test_excels_encodings_keep_their_accents(name):
    assert list(cu.read_pairs(CASES / name).corrupt) == ["The cafés near the gate", "The naïve fiancées"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Stolicą Polski jest piękna Łódź", "cp1250"),
        ("Hlavní město je tam, kde řeka teče", "cp1250"),
        ("Столица Франции это", "cp1251"),
        ("El niño y la señora están en Perú", "cp1252"),
        ("Işık çok güzel değil", "cp1254"),
        ("日本の首都は東京です", "cp932"),
        ("The café is naïve", "macroman"),
        ("½ → \x1b[0m é", "utf-8"),
    ],
)
def test_text_is_read_right_or_refused_but_never_garbled(text, encoding, tmp_path):
    (tmp_path / "texts.csv").write_bytes(f"text;label\r\n{text};a\r\n".encode(encoding))
    try:
        assert cu.read_table(tmp_path / "texts.csv", ["text"]).text[0] == text
    except cu.InputError as error:
        assert "encoding is unclear" in str(error) and encoding != "utf-8"


def test_a_stray_quote_swallows_no_rows(tmp_path):
    with pytest.raises(cu.InputError, match=r"line 2 of quotes\.tsv closes only in line 5"):
        cu.read_labelled(CASES / "quotes.tsv")
    rows = pd.DataFrame({"text": ['Two\nlines, "quoted"', "One"], "label": ["a", "b"]})
    rows.to_csv(tmp_path / "quoted.tsv", sep="\t", index=False)
    assert list(cu.read_labelled(tmp_path / "quoted.tsv").text) == list(rows.text)


def test_only_flagged_edges_are_in_a_circuit(distilgpt2):
    graph, table = json.loads((CASES / "graph.json").read_bytes()), pd.read_csv(CASES / "graph.csv")
    flags = table.set_index("edge").in_graph
    for source in (
        CASES / "graph.csv",
        CASES / "graph.json",
        graph,
        graph["edges"],
        table,
        flags,
        flags.astype(int),
    ):
        assert list(cu.read_circuit(distilgpt2, source)) == ["input->m0", "m0->logits"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "edge,pruned\ninput->m0,False\nm0->logits,True", "name it in_graph"),
        ("a.csv", "edge,in_graph\ninput->m0,maybe", "neither true nor false"),
        ("a.json", '{"input->m0": 0.5}', "neither true nor false"),
        ("a.json", '{"cfg": {"n_layers": 12, "n_heads": 12}, "edges": {}}', "another shape"),
        ("a.json", '{"format": 1, "graph": {}, "edges": null}', "`edges` of a.json are not a list"),
        ("a.txt", "(0 2)\na3.h1", "is not a component"),
    ],
)
def test_a_circuit_in_doubt_is_refused(name, text, cause, distilgpt2, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(cu.InputError, match=cause):
        cu.read_circuit(distilgpt2, tmp_path / name)


@pytest.mark.parametrize("first", ["L0 H2", "layer 0 head 2", "L0_H2", "Top 3 heads of 2027\n0.2"])
def test_a_first_name_is_not_taken_for_a_title(first, distilgpt2, tmp_path):
    (tmp_path / "heads.txt").write_text((CASES / "heads.txt").read_text().replace("L0 H2", first))
    nodes = cu.read_circuit(distilgpt2, tmp_path / "heads.txt").nodes
    assert [name for name in nodes if name[0] == "a"] == ["a0.h2", "a3.h1", "a4.h7"]


def test_missing_places_are_named(distilgpt2, tmp_path):
    with pytest.raises(cu.InputError, match="There is no file"):
        cu.load_scores(tmp_path / "scores.safetensors")
    with pytest.raises(cu.InputError, match="There is no folder"):
        cu.read_circuit(distilgpt2, ["0.2"]).save(tmp_path / "missing" / "circuit.json")
