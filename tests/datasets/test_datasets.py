import ast
import functools
import hashlib
import http.server
import threading

import pytest

import circutils as cu
from circutils.datasets import code, sources


def test_detokenized_code_reads_as_written():
    python = "def f ( a ) : NEW_LINE INDENT if ( a [ 0 ] ) : NEW_LINE INDENT print ( ' x ▁ , ' ) NEW_LINE DEDENT DEDENT f ( 1 )"
    assert code.detokenize(python, "python") == "def f(a):\n    if (a[0]):\n        print('x ,')\nf(1)"
    php = "< ? php function f ( $ n ) { for ( $ i = 0 ; $ i < $ n ; $ i ++ ) echo $ i ; } ? >"
    assert (
        code.detokenize(php, "php")
        == "<?php\nfunction f($n) {\n    for ($i = 0; $i < $n; $i++) echo $i;\n}\n?>"
    )


def test_public_code_sets(public_data):
    programs, tasks = cu.datasets.xlcost(), cu.datasets.humaneval()
    assert (len(programs), len(tasks)) == (128, 164) and tasks.notna().all(axis=None)
    assert not programs.stack().str.contains("NEW_LINE|INDENT|▁").any()
    assert all(ast.parse(program).body for program in tasks.python)


def test_ioi_answers_are_the_published_tokens(public_data, gpt2):
    pairs, published = cu.datasets.ioi(), cu.read_pairs(sources.public("ioi/gpt2.csv"))
    for ours, theirs in [("answer", "correct_idx"), ("distractor", "incorrect_idx")]:
        assert [gpt2.tokenizer.encode(text) for text in pairs[ours]] == [[int(i)] for i in published[theirs]]


def test_a_download_is_checked(tmp_path, monkeypatch):
    (tmp_path / "file.csv").write_bytes(b"whole")
    monkeypatch.delenv("CIRCUTILS_DATA", raising=False)
    monkeypatch.setattr(sources, "cache", lambda: tmp_path / "cache")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/file.csv"
        monkeypatch.setattr(
            sources,
            "PUBLIC",
            {"a/good": (url, hashlib.sha256(b"whole").hexdigest()), "a/bad": (url, "0" * 64)},
        )
        assert sources.public("a/good").read_bytes() == b"whole"
        with pytest.raises(cu.InputError, match="could not be downloaded whole"):
            sources.public("a/bad")
        server.shutdown()


def test_a_read_only_cache_is_named(monkeypatch):
    def refuse(*_):
        raise PermissionError("[Errno 13] Permission denied | Pooch could not create data cache folder")

    monkeypatch.delenv("CIRCUTILS_DATA", raising=False)
    monkeypatch.setattr(sources.pooch, "retrieve", refuse)
    with pytest.raises(cu.InputError, match="cannot be saved in the cache"):
        sources.public("ioi/gpt2.csv")
