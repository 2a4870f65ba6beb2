"""The chart's gRPC port, and grpcurl, which knows the messages only by reflection."""

import base64
import json

import numpy as np
import pytest

from tests.deploy.charts import pod_of, render
from tests.deploy.tools import attempt, run
from tests.service.grpc.channels import address_of
from tests.service.servers import ServerProcess, png

pytestmark = pytest.mark.deploy


def test_the_option_adds_the_port_to_the_pod_and_the_service():
    assert [port["name"] for port in render()["Service"]["spec"]["ports"]] == ["http"]
    objects = render(options={"grpc-port": 8001})
    port = objects["Service"]["spec"]["ports"][1]
    assert (port["port"], port["appProtocol"]) == (8001, "kubernetes.io/h2c")
    assert {"name": port["targetPort"], "containerPort": 8001} in pod_of(objects)["containers"][0]["ports"]


def test_grpcurl_lists_describes_probes_and_infers(tmp_path, tiny, expected):
    with ServerProcess(tmp_path, tiny, "--grpc-port", 0, "--api-key", "sesame") as server:
        target = "-plaintext", address_of(server)
        services = run("grpcurl", *target, "list").split()
        assert "inference.GRPCInferenceService" in services
        for service in services:
            assert "rpc " in run("grpcurl", *target, "describe", service)
        assert json.loads(run("grpcurl", *target, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}

        contents = {"bytes_contents": [base64.b64encode(png()).decode()]}
        entry = {"name": "image", "datatype": "BYTES", "shape": [1], "contents": contents}
        request = json.dumps({"model_name": "tiny", "inputs": [entry]})
        infer = "-d", request, *target, "inference.GRPCInferenceService/ModelInfer"
        assert "Unauthenticated" in attempt("grpcurl", *infer).stderr
        reply = json.loads(run("grpcurl", "-H", "authorization: Bearer sesame", *infer))
        logits = np.frombuffer(base64.b64decode(reply["rawOutputContents"][0]), "<f4")
        assert list(np.exp(logits) / np.exp(logits).sum()) == expected(png())
        assert "Traceback" not in server.log
