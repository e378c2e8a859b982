"""The page's evaluation views."""

# ruff: noqa: F811

import pytest

from support.browser import browser, expect, open_view, page  # noqa: F401
from support.evaluations import MARKUP, classify_parity, store_evaluation
from support.serving import ServerProcess

pytestmark = pytest.mark.browser


def test_evaluation_view_compares_variants_and_opens_a_changed_run(page, start_model_server):
    start_model_server(classify_parity)
    store_evaluation("--matrix", f"mode=accurate,{MARKUP}")
    with ServerProcess("ui") as server:
        open_view(page, server)
        page.get_by_role("link", name="Evaluations").click()
        expect(page.locator("h1")).to_have_text("Evaluations")
        page.locator("td.main a").click()
        expect(page.locator(".variants th[scope=col]")).to_have_text(["1mode=accurate", f"2mode={MARKUP}"])
        expect(page.locator(".variants tbody tr").first.locator("td")).to_contain_text(["0.833", "within noise"])
        expect(page.locator(".point-label")).to_have_text(["1", "2"])
        accurate_point, constant_point = (point.bounding_box() for point in page.locator(".chart circle").all())
        assert accurate_point["y"] < constant_point["y"]
        expect(page.locator(".change .badge")).to_have_text(["-1.000"] * 3 + ["+1.000"])

        page.get_by_label("Direction").select_option("better")
        expect(page.locator(".change")).to_have_count(1)
        expect(page.locator(".change")).to_contain_text(f"0 {MARKUP}")
        expect(page.locator("main img")).to_have_count(0)
        page.locator(".variant-runs a").click()
        expect(page.locator(".value pre", has_text=MARKUP)).to_contain_text([f"0 {MARKUP}", MARKUP])
        page.go_back()
        expect(page.get_by_label("Direction")).to_have_value("better")
