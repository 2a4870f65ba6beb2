"""A plain gRPC client, made of the server's own messages."""

import grpc
import numpy as np

from convserve.service.front_end.grpc.protocol import INFERENCE, POOL, message
from tests.service.servers import PATIENCE, ServerProcess, datatype_of, from_raw


def address_of(server):
    if isinstance(server, str):
        return server
    if isinstance(server, ServerProcess):
        return server.wait_for_log(r"listening for gRPC on (\S+)")[1]
    return server.server.grpc_address


class Client:
    """Has a connection of its own, and never retries."""

    def __init__(self, server, key=None, reads_ahead=True):
        options = {"grpc.use_local_subchannel_pool": 1, "grpc.enable_http_proxy": 0}
        options["grpc.http2.bdp_probe"] = int(reads_ahead)  # which lets the server send megabytes unread
        options["grpc.max_receive_message_length"] = -1
        self.channel = grpc.insecure_channel(address_of(server), list(options.items()))
        self._metadata = [("authorization", f"Bearer {key}")] if key else []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def begin(self, name, /, seconds=PATIENCE, metadata=(), compression=None, **fields):
        """The call, as a future."""
        method = POOL.FindServiceByName(INFERENCE).methods_by_name[name]
        request, reply = message(method.input_type.full_name), message(method.output_type.full_name)
        stub = self.channel.unary_unary(f"/{INFERENCE}/{name}", request.SerializeToString, reply.FromString)
        return stub.future(request(**fields), seconds, [*self._metadata, *metadata], compression=compression)

    def call(self, name, /, **fields):
        return self.begin(name, **fields).result()

    def infer(self, fields, **others):
        return self.begin("ModelInfer", **(fields | others))


def tensors(model, **arrays):
    """The fields of a request with raw inputs."""
    return {
        "model_name": model,
        "inputs": [
            {"name": name, "datatype": datatype_of(x), "shape": x.shape} for name, x in arrays.items()
        ],
        "raw_input_contents": [x.tobytes() for x in arrays.values()],
    }


def photos(*files, model="tiny"):
    entry = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [len(files)],
        "contents": {"bytes_contents": files},
    }
    return {"model_name": model, "inputs": [entry]}


def outputs(call):
    reply = call.result()
    return {
        entry.name: from_raw(raw, entry.datatype).reshape(entry.shape)
        for entry, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
    }


def refusal(call, code):
    """The sentence of a call that has failed with this code."""
    assert call.code().name == code, call.details()
    return call.details()


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)
