"""The endpoints of the web page's evaluation views."""

from pathlib import Path

import pytest

from support.evaluations import MARKUP, classify_parity, store_evaluation
from support.serving import ServerProcess


def test_evaluation_endpoints_serve_variants_and_changed_rows(start_model_server):
    start_model_server(classify_parity)
    first_id = store_evaluation("--matrix", "mode=accurate,constant", row_count=104)
    cached_id = store_evaluation()
    Path(".engine/evals/eval-0.json").write_text("{")
    with ServerProcess("ui") as server:

        def get_changes(report_id=first_id, **query):
            return server.http.get(f"/ui/evaluations/{report_id}/changes", params={"score": "correct"} | query)

        corrupt, cached, first = server.http.get("/ui/evaluations").json()["entries"]
        assert "eval-0.json is not a file from" in corrupt["error"]
        assert (cached["id"], first) == (cached_id, server.http.get(f"/ui/evaluations/{first_id}").json())
        assert [variant["label"] for variant in first["variants"]] == ["mode=accurate", "mode=constant"]
        assert [variant["scores"][0]["summary"]["mean"] for variant in first["variants"]] == [103 / 104, 0.5]
        row_cost = first["variants"][0]["usage"]["cost"] / 104
        assert cached["variants"][0]["usage"]["cost"] == pytest.approx(6 * row_cost)
        assert row_cost > 0

        changes = get_changes(variant=1).json()
        assert (changes["shared_count"], changes["worse_count"], changes["better_count"]) == (104, 52, 1)
        row = changes["rows"][0]
        assert (row["line"], row["difference"]) == (3, -1)
        assert MARKUP in row["inputs"]
        assert row["variant_runs"][0]["explanation"] == "expected odd"
        for side, expected_parity in ("reference_runs", "odd"), ("variant_runs", "even"):
            assert server.get_run(row[side][0]["run_id"])["output"] == {"parity": expected_parity}
        last_page = get_changes(variant=1, offset=changes["next_offset"]).json()
        assert ([row["difference"] for row in last_page["rows"]], last_page["next_offset"]) == ([-1, -1, 1], None)
        across = get_changes(cached_id, reference_id=first_id, reference=1, direction="better").json()
        assert (across["shared_count"], [row["line"] for row in across["rows"]]) == (6, [3, 5, 7])

        assert "variant index 2 is out of range" in get_changes(variant=2).json()["detail"]
        assert get_changes(score="missing").status_code == 422
        assert [get_changes(reference_id=name).status_code for name in ("eval-0", "eval-1", "../x")] == [409, 404, 404]
        for suffix in "", f"/{first_id}", f"/{first_id}/changes":
            assert server.http.get(f"/ui/evaluations{suffix}", headers={"Authorization": ""}).status_code == 401
