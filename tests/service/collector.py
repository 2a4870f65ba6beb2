"""An OTLP receiver on loopback, over HTTP or gRPC, made from the protocol's published definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.service.servers import wait_until


def attributes(owner):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in owner.attributes}


class Trace(NamedTuple):
    request: object
    stages: list
    """The request's children, by their start."""

    @property
    def names(self):
        return [span.name for span in self.stages]

    def milliseconds(self, name):
        spans = [span for span in self.stages if span.name == name]
        return sum(span.end_time_unix_nano - span.start_time_unix_nano for span in spans) / 1e6


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.resources = [], []

    def Export(self, request, context=None):
        for group in request.resource_spans:
            self.resources.append(attributes(group.resource))
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def trace_of(self, reply):
        """Waits for the span of the request that got this reply, which is sent after its children."""
        wanted = reply.headers["x-request-id"]
        (request,) = wait_until(
            lambda: [span for span in self.spans if attributes(span).get("convserve.request_id") == wanted]
        )
        stages = [span for span in self.spans if span.parent_span_id == request.span_id]
        return Trace(request, sorted(stages, key=lambda span: span.start_time_unix_nano))


@contextmanager
def collecting(protocol="http/protobuf"):
    """A collector, whose `variables` send a server's spans to it."""
    collector = Collector()
    with (_over_grpc if protocol == "grpc" else _over_http)(collector) as port:
        collector.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "no_proxy": "127.0.0.1",
        }
        if protocol == "grpc":
            collector.variables["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
        yield collector


@contextmanager
def _over_grpc(collector):
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(None).wait()


@contextmanager
def _over_http(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
