"""The server's CPU time for a small inference over gRPC and over HTTP: `python -m benchmarks.server.grpc_cpu`.

Both protocols send the same two tensors of six values to one server, whose model adds them. Beside it runs a bare
`grpc.aio` server that echoes the same message, which shows what grpcio takes before any of our code runs. The three
are loaded in turn for several short rounds. CPU time covers all of a server's processes, but not the clients.
For a short run: `--rounds 1`.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import onnx
import onnx.parser
import psutil

from benchmarks.server.load import (
    HOST,
    PATIENCE,
    Server,
    drive,
    for_requests,
    free_port,
    post,
    report,
    serving,
)
from convserve.service.front_end.grpc.protocol import INFERENCE, message

TARGET = 1.5
"""The CPU time of a gRPC call over that of an HTTP request."""
GRAPH = """
    <ir_version: 8, opset_import: ["" : 17]>
    add (float[N, 2, 3] a, float[N, 2, 3] b) => (float[N, 2, 3] sum) { sum = Add(a, b) }
"""
VALUES = np.arange(6, dtype="<f4")
INPUTS = [{"name": name, "datatype": "FP32", "shape": [1, 2, 3]} for name in "ab"]
HTTP_BODY = json.dumps({"inputs": [entry | {"data": VALUES.tolist()} for entry in INPUTS]}).encode()
GRPC_BODY = message("inference.ModelInferRequest")(
    model_name="add", inputs=INPUTS, raw_input_contents=[VALUES.tobytes()] * 2
).SerializeToString()
ECHO_SERVER = f"""
import asyncio, sys, grpc

async def echo(request, context):
    return request

async def serve():
    methods = dict(ModelInfer=grpc.unary_unary_rpc_method_handler(echo))
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("{INFERENCE}", methods)])
    server.add_insecure_port(sys.argv[1])
    await server.start()
    await server.wait_for_termination()

asyncio.run(serve())
"""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--connections", nargs="+", type=int, default=[1, 32], help="each with one call open")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=1000, help="in each round")
    args = parser.parse_args()

    with ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "add.onnx"
        onnx.save(onnx.parser.parse_model(GRAPH), model)
        grpc_port = free_port()
        options = "--device", "cpu", "--workers", 1, "--grpc-port", grpc_port
        ours = stack.enter_context(serving(["-m", "convserve", "serve", model, *options]))
        echo = stack.enter_context(echo_server())
        loads: dict[str, tuple[Server, Callable[[int, int], None]]] = {
            "HTTP": (ours, partial(call_http, ours)),
            "gRPC": (ours, partial(call_grpc, grpc_port)),
            "grpcio echo": (echo, partial(call_grpc, echo.port)),
        }
        print(f"{'CPU µs for each call':22}" + "".join(f"{name:>13}" for name in loads))
        verdicts = {}
        for connections in args.connections:
            seconds: Counter[str] = Counter()
            for _, load in loads.values():
                load(connections, args.calls // 10)  # starts threads and touches memory
            for _ in range(args.rounds):
                for name, (server, load) in loads.items():
                    before = server.cpu_seconds()
                    load(connections, args.calls)
                    seconds[name] += server.cpu_seconds() - before
            http, ours_grpc, bare = (1e6 * seconds[name] / (args.rounds * args.calls) for name in loads)
            print(f"{f'{connections} at once':22}{http:13.0f}{ours_grpc:13.0f}{bare:13.0f}", flush=True)
            claim = (
                f"{connections} at once: gRPC takes {ours_grpc / http:.2f}× HTTP's CPU time (target {TARGET}×), "
                f"and grpcio alone {bare / http:.2f}×"
            )
            verdicts[claim] = ours_grpc / http <= TARGET
    return report(verdicts)


@contextmanager
def echo_server() -> Iterator[Server]:
    port = free_port()
    process = psutil.Popen([sys.executable, "-c", ECHO_SERVER, f"{HOST}:{port}"])
    try:
        yield Server(process, port)
    finally:
        process.kill()
        process.wait()


def call_http(server: Server, connections: int, calls: int) -> None:
    request = post("/v2/models/add/infer", HTTP_BODY, "application/json")
    replies = drive(server, [request], connections, for_requests(calls))
    if replies.keys() != {200}:
        raise SystemExit(f"requests failed, with the statuses {list(replies)}")


def call_grpc(port: int, connections: int, calls: int) -> None:
    go_on = for_requests(calls)
    own_connection = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]

    async def client() -> None:
        async with grpc.aio.insecure_channel(f"{HOST}:{port}", own_connection) as channel:
            infer = channel.unary_unary(f"/{INFERENCE}/ModelInfer")
            async with asyncio.timeout(PATIENCE):
                await channel.channel_ready()
            while go_on():
                await infer(GRPC_BODY)

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(connections)))

    asyncio.run(clients())


if __name__ == "__main__":
    sys.exit(main())
