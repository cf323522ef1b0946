import pytest

from tests.docs.tables import DOCS, PLACE, TABLES, regenerated

PAGES = [page for page in sorted(DOCS.glob("*.md")) if PLACE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_it_is_current(page):
    assert page.read_text() == regenerated(page.read_text()), "Run `make tables`."


def test_each_has_a_place():
    assert {PLACE.search(page.read_text())[2] for page in PAGES} == TABLES.keys()
