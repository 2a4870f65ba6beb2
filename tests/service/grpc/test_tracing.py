from types import SimpleNamespace

import pytest

from tests.service.collector import attributes, collecting
from tests.service.grpc.channels import Client, photos
from tests.service.servers import ServerProcess, png
from tests.service.test_tracing import PARENT, SAMPLED, TRACE

pytestmark = pytest.mark.system


def test_a_call_continues_its_clients_trace(tmp_path, tiny):
    with (
        collecting() as collector,
        ServerProcess(tmp_path, tiny, "--grpc-port", 0, environment=collector.variables) as server,
        Client(server) as client,
    ):
        call = client.infer(photos(png()), metadata=SAMPLED.items())
        trace = collector.trace_of(SimpleNamespace(headers=dict(call.trailing_metadata())))
    span = trace.request
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.name == "inference.GRPCInferenceService/ModelInfer"
    assert attributes(span)["rpc.grpc.status_code"] == 0
    assert set(trace.names) == {"decode", "queue", "inference"}
