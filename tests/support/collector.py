"""An OTLP receiver on the loopback interface, over HTTP and gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
lazy import grpc
lazy from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server


class ReceivedSpan(NamedTuple):
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    attributes: dict
    resource: dict
    proto: object


class OtlpCollector:
    """Records `spans`, their HTTP `requests` and `metrics`. It responds with `status`, or never if that is None."""

    def __init__(self, status=200):
        self.spans = []
        self.requests = []
        self.metrics = []
        self._closed = threading.Event()
        collector = self

        class RequestHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                is_metrics = self.path.endswith("/metrics")
                if not is_metrics:
                    collector.requests.append((self.path, self.headers))
                if status is None:
                    collector._closed.wait()
                    return
                if is_metrics:
                    collector.record_metrics(ExportMetricsServiceRequest.FromString(body))
                else:
                    collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http_server = ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler)
        self._grpc_server = None
        self.url = f"http://127.0.0.1:{self._http_server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http_server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._http_server.shutdown()
        self._http_server.server_close()
        if self._grpc_server:
            self._grpc_server.stop(None).wait()

    def start_grpc_server(self):
        """Start accepting spans over gRPC, and return that endpoint's URL."""
        self._grpc_server = grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, self._grpc_server)
        port = self._grpc_server.add_insecure_port("127.0.0.1:0")
        self._grpc_server.start()
        return f"http://127.0.0.1:{port}"

    def Export(self, request, _context=None):
        """Record the spans of `request`. The gRPC service defines this method's name."""
        for resource_spans in request.resource_spans:
            resource = _decode_attributes(resource_spans.resource)
            for span in (span for scope in resource_spans.scope_spans for span in scope.spans):
                ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
                self.spans.append(ReceivedSpan(span.name, *ids, _decode_attributes(span), resource, span))
        return trace_service_pb2.ExportTraceServiceResponse()

    def record_metrics(self, request):
        """Record a (name, attributes, count, sum) tuple for each histogram point of `request`."""
        scopes = (scope for resource in request.resource_metrics for scope in resource.scope_metrics)
        for metric in (metric for scope in scopes for metric in scope.metrics):
            for point in metric.histogram.data_points:
                self.metrics.append((metric.name, _decode_attributes(point), point.count, point.sum))

    def find_spans(self, name):
        return [span for span in self.spans if span.name == name]

    def format_span_tree(self):
        """Return an indented line per span, with its error or stop reason. Assert that parents enclose children."""
        span_ids = {span.span_id for span in self.spans}
        sorted_spans = sorted(self.spans, key=lambda span: span.proto.start_time_unix_nano)
        lines = []

        def add_subtree(span, depth):
            reason = span.attributes.get("error.type") or span.attributes.get("engine.stopped")
            lines.append("  " * depth + span.name + (f" ({reason})" if reason else ""))
            for child in (child for child in sorted_spans if child.parent_id == span.span_id):
                assert child.trace_id == span.trace_id
                assert span.proto.start_time_unix_nano <= child.proto.start_time_unix_nano
                assert child.proto.end_time_unix_nano <= span.proto.end_time_unix_nano
                add_subtree(child, depth + 1)

        for root in (span for span in sorted_spans if span.parent_id not in span_ids):
            add_subtree(root, 0)
        return "\n".join(lines)


def _decode_attributes(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}
