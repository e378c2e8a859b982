"""The draft-and-critique machine, stopped by its budget and resumed."""

from support.commands import run_cli


def test_resume_preserves_writer_conversation(start_model_server):
    rejection = {"notes": "Name the day.", "meets_brief": False}
    acceptance = {"notes": "", "meets_brief": True}
    server = start_model_server(
        "We are open on more days now.", "Open more.", rejection, "Open on Sundays.", acceptance
    )
    run_arguments = [
        "run",
        "machines/editor.yaml",
        "Announce Sunday opening.",
        "-i",
        "max_words=4",
        "--run-id",
        "notice",
    ]
    assert run_cli(*run_arguments, "--budget", "model_calls=3").code == 1
    result = run_cli("resume", "notice", "--budget", "model_calls=9")
    assert result.json == {"text": "Open on Sundays.", "drafts": 3, "state": "accepted"}
    assert [message["content"] for message in server.requests[3].body["messages"][1:]] == [
        "Announce Sunday opening.",
        "We are open on more days now.",
        "Revise it. It has 7 words, which is too many.",
        "Open more.",
        "Revise it. Name the day.",
    ]
    assert run_cli("replay", "notice").json == result.json
    assert len(server.requests) == 5
