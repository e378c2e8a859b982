"""Export as configured by the `OTEL_*` variables, observed in the spans that a subprocess sends before it exits."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from support.collector import OtlpCollector
from support.machines import run_cli_subprocess, write_test_file
from support.model_server import ModelServer

DEFAULT_SPAN_TREE = "invoke_workflow case\n  compute a"


@pytest.fixture(autouse=True)
def write_default_machine(collector):
    write_test_file("steps: [{id: a, compute: 1}]")


def run_and_get_warnings():
    """Run the machine, assert that it succeeds even if the export fails, and return the lines of stderr."""
    result = run_cli_subprocess("run", "case.yaml", "--quiet")
    assert (result.returncode, result.stdout) == (0, "1\n")
    return result.stderr.splitlines()


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


def test_command_exports_its_spans_before_exit(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    write_test_file("steps: [{id: greet, ask: hi}]")
    with ModelServer("Hello.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        result = run_cli_subprocess("run", "case.yaml", "--quiet", "--model", "openai:small")
    assert (result.returncode, result.stderr) == (0, "")
    assert collector.format_span_tree() == "invoke_workflow case\n  ask greet\n    chat small"
    chat, _, root = collector.spans
    assert (chat.attributes["gen_ai.provider.name"], chat.attributes["gen_ai.usage.input_tokens"]) == ("openai", 10)
    assert (root.trace_id, root.parent_id, root.resource["service.name"]) == ("a" * 32, "b" * 16, "engine")
    assert [(path, headers["x-team"]) for path, headers in collector.requests] == [("/v1/traces", "blue")]


def test_grpc_export_is_configured_by_a_dotenv_file(collector, monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    settings = f"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={collector.start_grpc_server()}\nOTEL_EXPORTER_OTLP_PROTOCOL=grpc\n"
    write_test_file(settings + "OTEL_SERVICE_NAME=shop\n", ".env")
    assert run_and_get_warnings() == []
    assert (collector.format_span_tree(), collector.requests) == (DEFAULT_SPAN_TREE, [])
    assert collector.spans[0].resource["service.name"] == "shop"


def test_console_exporter_writes_to_stderr(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console, otlp")
    assert '    "name": "compute a",' in run_and_get_warnings()
    assert collector.format_span_tree() == DEFAULT_SPAN_TREE


def test_fast_loop_drops_no_spans(collector):
    write_test_file("steps: [{for_each: range(5000), do: {compute: 1}}, {compute: 1}]")
    assert run_and_get_warnings() == []
    assert len(collector.spans) == 5003


def test_spans_are_exported_after_sigint(collector):
    write_test_file("steps: [{id: a, call: std/sleep, with: {seconds: 600}}]")
    command = [sys.executable, "-m", "engine", "run", "case.yaml", "--events"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(event for event in map(json.loads, process.stderr) if event["type"] == "tool_called")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert (
        collector.format_span_tree() == "invoke_workflow case\n  call a (cancelled)\n    execute_tool sleep (cancelled)"
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_SDK_DISABLED", "TRUE"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_EXPORTER_OTLP_ENDPOINT", "")],
)
def test_disabled_tracing_does_not_import_opentelemetry(collector, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    result = run_python("import sys, engine; engine.load('case.yaml').run(); print('opentelemetry' in sys.modules)")
    assert (result.stdout, result.stderr, collector.requests) == ("False\n", "", [])


@pytest.mark.parametrize("missing_module", ["opentelemetry", "opentelemetry.sdk"])
def test_missing_extra_logs_one_warning(missing_module):
    result = run_python(
        f"import sys, engine; sys.modules[{missing_module!r}] = None" + "; engine.load('case.yaml').run()" * 2
    )
    (warning,) = result.stderr.splitlines()
    assert '".[otel]"' in warning


def test_global_provider_is_not_set(collector):
    result = run_python(
        "import engine; from opentelemetry import trace; engine.load('case.yaml').run();"
        "print(type(trace.get_tracer_provider()).__name__)"
    )
    assert (result.stdout, collector.format_span_tree()) == ("ProxyTracerProvider\n", DEFAULT_SPAN_TREE)


@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [
        ("OTEL_TRACES_EXPORTER", "pigeon", "'pigeon'"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "'http/json'"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
        ("OTEL_BSP_EXPORT_TIMEOUT", "soon", "OTEL_BSP_EXPORT_TIMEOUT"),
    ],
)
def test_invalid_setting_logs_one_warning(monkeypatch, name, value, expected_text):
    monkeypatch.setenv(name, value)
    (warning,) = run_and_get_warnings()
    assert expected_text in warning


@pytest.mark.parametrize(("status", "expected_text"), [(401, "401"), (None, "no response")])
def test_rejecting_or_unresponsive_collector_logs_one_warning(monkeypatch, status, expected_text):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")  # longer than the timeout of `run_cli_subprocess`
    with OtlpCollector(status) as failing_collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", failing_collector.url)
        (warning,) = run_and_get_warnings()
    assert expected_text in warning


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_unreachable_collector_logs_one_warning(monkeypatch, protocol):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        (warning,) = run_and_get_warnings()
    assert "cannot export spans" in warning
