"""Is generated text code in a given language? It is parsed by tree-sitter, and never run."""

import re

lazy import tree_sitter
lazy import tree_sitter_c_sharp
lazy import tree_sitter_php
lazy import tree_sitter_python
lazy import tree_sitter_rust

from circutils.errors import choose

# For each language: its grammar, and its kinds of function.
_LANGUAGES = {
    "python": (lambda: tree_sitter_python.language(), {"function_definition"}),
    "rust": (lambda: tree_sitter_rust.language(), {"function_item"}),
    "csharp": (lambda: tree_sitter_c_sharp.language(), {"method_declaration", "local_function_statement"}),
    "php": (lambda: tree_sitter_php.language_php_only(), {"function_definition", "method_declaration"}),
}


def has_function(text: str, language: str) -> bool:
    """Whether the text, up to any code fence, holds a whole function with a body and no syntax error.

    `language` is `"python"`, `"rust"`, `"csharp"` or `"php"`. What follows the function may be cut short.
    """
    choose("language", language, _LANGUAGES)
    grammar, functions = _LANGUAGES[language]
    code = re.sub(r"<\?php|\?>", "", text.partition("```")[0])
    end = len(code.encode())
    # A class that is cut short would make its whole methods errors too, so it is closed after its last one.
    if language in ("csharp", "php"):
        code = code[: code.rfind("}") + 1]
        end = len(code.encode())
        code += "\n}" * (code.count("{") - code.count("}"))
    nodes = [tree_sitter.Parser(tree_sitter.Language(grammar())).parse(code.encode()).root_node]
    while nodes:
        node = nodes.pop()
        body = node.child_by_field_name("body")
        if (
            node.type in functions
            and node.end_byte <= end
            and not node.has_error
            and body
            and body.named_child_count
        ):
            return True
        nodes += node.children
    return False
