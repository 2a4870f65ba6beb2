"""One of benchmarks/predictors.py behind FastAPI and grpcio. Both take a photo's bytes, and answer with JSON."""

import argparse
import json
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from benchmarks import predictors
from benchmarks.server.load import HOST

SERVICE, METHOD = "Rival", "Predict"
UNLIMITED_MESSAGES = [("grpc.max_receive_message_length", -1)]


def serve(predictor: predictors.Predictor, port: int, grpc_port: int) -> None:
    def answer(file: bytes) -> bytes:
        return json.dumps(predictor.to_json(predictor.predict(file))).encode()

    server = grpc.server(ThreadPoolExecutor(), options=UNLIMITED_MESSAGES)
    methods = {METHOD: grpc.unary_unary_rpc_method_handler(lambda file, context: answer(file))}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    server.add_insecure_port(f"{HOST}:{grpc_port}")
    server.start()

    app = FastAPI()

    @app.get("/health")
    async def health() -> str:
        return "ok"

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        return Response(await run_in_threadpool(answer, await request.body()), media_type="application/json")

    uvicorn.run(app, host=HOST, port=port)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictor", help="as in benchmarks.predictors:Classifier")
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--grpc-port", type=int, required=True)
    args = parser.parse_args()
    serve(pkgutil.resolve_name(args.predictor)(args.model, args.device), args.port, args.grpc_port)
