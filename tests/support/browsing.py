"""For tests that use the `page` fixture."""

import pytest
from waiting import PATIENCE

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is missing")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()
