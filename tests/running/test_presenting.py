import json
import math

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import tiny
from matplotlib.text import Text

import circutils as cu

TEXT = r"<script>$\broken{$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_scores_rank_and_pass_on_as_components(model):
    scores = cu.patch(model, tiny.pairs(), "all")
    series = scores.to_series()
    assert list(scores.top(3)) == list(series.abs().nlargest(3).index)
    assert list(scores.top(3, by="value")) == list(series.nlargest(3).index)
    assert list(cu.patch(model, tiny.pairs(), scores.top(3))) == list(scores.top(3))
    assert scores.to_frame().eval("low <= value <= high").all() and scores["m0"] == series["m0"]


def test_each_kind_of_scores_draws_on_the_given_axes(model):
    rows = tiny.pairs()
    heads = cu.patch(model, rows, "all")
    for scores, is_heatmap in [
        (heads, True),
        (cu.patch_positions(model, rows), True),
        (cu.patch(model, rows, "mlps"), False),
    ]:
        ax = plt.subplots()[1]
        assert scores.plot(ax=ax) is ax and bool(ax.lines) != is_heatmap
    mesh = heads.plot().collections[0]
    assert mesh.get_array()[1, -1] == heads["m1"] and mesh.norm.vmin == -mesh.norm.vmax


def test_users_text_stays_text(model):
    scores = cu.patch(model, tiny.pairs(), {TEXT: ["m0"], "other": ["m1"]})
    claims = cu.Claims()
    claims.add(TEXT, TEXT, 1.0, above=0)
    assert "<script>" not in scores._repr_html_() + claims._repr_html_()
    scores.plot(title=TEXT).figure.canvas.draw()
    cu.patch_positions(model, tiny.pairs(), "mlps", {TEXT: "last"}).plot().figure.canvas.draw()
    cu.plots.curves(
        pd.DataFrame({"x": [1], "value": [2], "kind": [TEXT]}), "x", hue="kind"
    ).figure.canvas.draw()


@pytest.mark.parametrize(
    ("estimate", "options", "verdict"),
    [
        ((2, 1, 3), {"above": 0}, "supported"),
        ((2, 1, 3), {"below": 0}, "not supported"),
        ((2, -1, 3), {"above": 0}, "inconclusive"),
        ((2, math.nan, math.nan), {"above": 0}, "inconclusive"),
        ((0, -0.1, 0.1), {"above": -1, "below": 1}, "supported"),
        (0, {"above": 0}, "not supported"),
        ((2, 1, 3), {"above": 0, "testable": False}, "not testable"),
        (math.nan, {"above": 0}, "not testable"),
    ],
)
def test_verdicts(estimate, options, verdict):
    claims = cu.Claims()
    claims.add("claim", "paper", estimate, **options)
    assert list(claims.to_frame().verdict) == [verdict]


def test_claims_can_say_each_outcome_as_it_is_added(capsys):
    cu.Claims().add("Quiet", "", 1, above=0)
    claims = cu.Claims(show=True)
    claims.add("It rises", "", (0.5, -0.25, 1), above=0)
    claims.add("It falls", "", float("nan"), below=0)
    assert (
        capsys.readouterr().out
        == "It rises: inconclusive. Measured: 0.5 (-0.25 to 1).\nIt falls: not testable.\n"
    )


def test_a_report_saves_each_figure_three_ways_and_reads_back(tmp_path):
    report = cu.Report(
        "study", {"In": ['# Defaults\nseed = 0\nout = ""'], "seed": "3", "out": str(tmp_path / "a")}
    )
    data = pd.DataFrame({"x": [1, 2], "value": [0.5, 0.7]})
    report.figure("curve", cu.plots.curves(data, "x", title="A message"), data)
    report.finish(cu.Claims())
    assert {p.name for p in report.folder.iterdir()} == {
        "curve.png",
        "curve.pdf",
        "curve.csv",
        "claims.csv",
        "run.json",
    }
    assert b"/Type3" not in (report.folder / "curve.pdf").read_bytes()
    assert cu.read_runs([tmp_path], "curve").to_dict("list") == data.assign(run="a", seed=3).to_dict("list")
    with pytest.raises(cu.InputError, match="cannot name a file"):
        report.table("../escape", data)
    (report.folder / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(cu.InputError, match="newer circutils"):
        cu.read_runs([tmp_path], "curve")


def test_a_report_keeps_dollars_as_text_and_names_a_missing_table(tmp_path):
    report = cu.Report("study", {"In": ['# Defaults\nout = ""'], "out": str(tmp_path)})
    data = pd.DataFrame({"x": [TEXT], "value": [0.5]})
    report.figure("dots", cu.plots.intervals(data, "x", title=TEXT), data)
    report.finish(cu.Claims())
    assert json.loads((tmp_path / "run.json").read_bytes())["figures"] == {"dots": TEXT}
    assert "mathjax_ignore" in data._repr_html_() and "<script>" not in data._repr_html_()
    with pytest.raises(cu.InputError, match="did you mean 'dots'"):
        cu.read_runs([tmp_path], "dot")


def test_runs_are_filtered_by_model_and_labelled_apart(tmp_path):
    for name, model in {"a_111111": "x/small", "b_222222": "x/small", "c_333333": "C:\\big\\"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "t.csv").write_text("value\n1\n")
        (tmp_path / name / "run.json").write_text(json.dumps({"parameters": {"model": model, "task": "$x"}}))
    found = cu.read_runs([tmp_path], "t", setting=lambda run: f"{run.model}, {run.task}")
    assert found.setting.tolist() == ["small, $x 111111", "small, $x 222222", "big, $x"]
    assert cu.read_runs([tmp_path], "t", model="x/small").run.tolist() == ["a_111111", "b_222222"]
    with pytest.raises(cu.InputError, match="no finished runs of x/other"):
        cu.read_runs([tmp_path], "t", model="x/other")


def test_a_category_keeps_its_style_when_others_are_absent():
    table = pd.DataFrame({"x": [1, 2, 3], "value": 1.0, "method": pd.Categorical(list("abc"))})
    whole, part = (cu.plots.curves(rows, "x", hue="method").lines[-1] for rows in (table, table[2:]))
    assert (whole.get_color(), whole.get_marker()) == (part.get_color(), part.get_marker())


@pytest.mark.parametrize("seed", range(3))
def test_each_of_many_crowded_points_gets_a_label_that_touches_no_other(seed):
    rng = np.random.default_rng(seed)
    places = rng.normal(size=(4, 2)).repeat(4, 0) + rng.normal(0, 0.03, (16, 2))
    names = [f"({a}, {b})" for a, b in np.ndindex(4, 4)]
    ax = cu.plots.points(places, pd.Series(1, names), cu.plots.panels(3, "")[2])
    ax.figure.canvas.draw()
    assert {text.get_text(): tuple(text.xy) for text in ax.texts} == dict(
        zip(names, map(tuple, places), strict=True)
    )
    boxes = [Text.get_window_extent(text) for text in ax.texts]  # without the line to the point
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 16


def test_bad_input_is_two_lines_in_a_notebook_and_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cell = '# Defaults\npairs = "ioi"  # a file, or one of: ioi\nout = ""'
    names = {"__name__": "__main__", "cu": cu, "In": [cell], "pairs": "my_pairs.csv", "out": ""}
    with pytest.raises(cu.InputError) as caught:
        exec('cu.Report("audit", globals())', names)
    line, message = caught.value._render_traceback_()
    assert line.startswith("Line 1") and str(tmp_path / "my_pairs.csv") in message
    cu.Report("audit", names | {"pairs": "IOI"})
    assert not list(tmp_path.iterdir())
    with pytest.raises(cu.InputError, match="did you mean 'ioi'"):
        cu.datasets.task("IOI", None)


def test_any_figure_is_saved_without_type_3_fonts(tmp_path):
    with matplotlib.rc_context({"pdf.fonttype": 3}):
        cu.plots.intervals(pd.DataFrame({"x": ["a"], "value": [1]}), "x").figure.savefig(tmp_path / "a.pdf")
    assert (
        b"/Type3" not in (tmp_path / "a.pdf").read_bytes()
        and b"/FontFile2" in (tmp_path / "a.pdf").read_bytes()
    )


def test_scores_without_intervals_say_how_to_get_them(model):
    assert "per='pair'" in repr(cu.attribute_edges(model, tiny.pairs(), "eap"))
    assert "per='pair'" not in repr(cu.attribute_edges(model, tiny.pairs(), "eap", per="pair"))
