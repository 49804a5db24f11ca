"""The gallery of the committed results leads with answers, and works on a phone."""

import re
from urllib.parse import unquote

import pytest

from circutils.io.files import BUNDLED
from circutils.running.gallery import write_gallery


@pytest.fixture
def gallery(tmp_path):
    for notebook in (BUNDLED / "figures" / "laptop").glob("*/"):
        notebook.copy_into(tmp_path)
    return write_gallery(tmp_path)


def test_no_link_is_dead_and_runs_of_one_notebook_have_different_names(gallery):
    page = gallery.read_text(encoding="utf-8")
    links = re.findall(r'(?:href|src)="(?!https:|#|data:)([^"]+)"', page)
    assert (
        len(links) > 100 and [link for link in links if not (gallery.parent / unquote(link)).is_file()] == []
    )
    for section in page.split("<section")[1:]:
        names = re.findall(r"<summary><b>(.*?)</b>", section)
        assert names and len(set(names)) == len(names)


@pytest.mark.parametrize("width", [390, 1366])
def test_the_papers_come_first_and_every_verdict_is_in_view(gallery, browse, width):
    with browse(gallery, width) as page:
        cards = page.locator("nav a").all_inner_texts()
        verdicts = r"(\n.*: (supported|not supported|inconclusive|not testable)){2,4}$"
        assert all(re.search(r"\?\n.*(et al\.|Sun)" + verdicts, card.strip()) for card in cards[:5])
        assert page.locator("nav img").count() == 5
        assert any("The circuit " in card for card in cards[5:])
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        sides = page.evaluate(
            "[...document.querySelectorAll('td')].map(cell => cell.getBoundingClientRect().right)"
        )
        assert len(sides) > 100 and max(sides) <= width
