import pytest

from circutils.datasets import has_function, humaneval_tasks

WHOLE = {
    "python": "def add(a, b):\n    return a + b\n",
    "rust": "fn add(a: i32, b: i32) -> i32 {\n    a + b\n}\n",
    "csharp": "using System;\nclass Program {\n  static int Add(int a, int b) {\n    return a + b;\n  }\n",
    "php": "<?php\nfunction add($a, $b) {\n    return $a + $b;\n}\n",
}


@pytest.mark.parametrize("language", WHOLE)
def test_a_function_counts_in_its_own_language_only(language):
    for ending in ("", "```\nThis adds them.", "\nprint(add(1,"):
        assert [own for own in WHOLE if has_function(WHOLE[language] + ending, own)] == [language]


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("fn: fn: fn: fn:", "rust"),
        ("fn add(a, b):\n    return a + b\n", "rust"),
        ("fn add(a: i32) -> i32 {\n    if a > 0 { 1 }", "rust"),
        ("function function function", "php"),
        ("function add($a) {\n    if ($a) { return 1; }\n", "php"),
        ("public static int Add(int a) {\n  if (a > 0) { return 1; }\n", "csharp"),
        ("public void Add();", "csharp"),
        ("```\nfn add() { 1; }", "rust"),
        ("", "python"),
    ],
)
def test_keywords_and_unfinished_functions_do_not_count(text, language):
    assert not has_function(text, language)


def test_the_public_tasks_are_sentences_that_name_no_language(public_data):
    tasks = humaneval_tasks()
    assert len(tasks) > 100 and not tasks.str.contains(r"(?i)python|>>>|\n").any()
