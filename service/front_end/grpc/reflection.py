"""The standard reflection service, from which tools such as grpcurl learn the messages."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from convserve.service.front_end.grpc.call import Call, NoRequest
from convserve.service.front_end.grpc.gateway import Method
from convserve.service.front_end.grpc.protocol import HEALTH, INFERENCE, POOL, REFLECTION, parse

_servicer: Any = reflection.aio.ReflectionServicer([INFERENCE, HEALTH, REFLECTION], POOL)


async def _reflect(call: Call) -> None:
    async def requests() -> AsyncIterator[ServerReflectionRequest]:
        with suppress(NoRequest):
            while True:
                yield parse(ServerReflectionRequest, await call.read())

    async for reply in _servicer.ServerReflectionInfo(requests(), call.context):
        await call.context.write(reply.SerializeToString())


METHODS = {"ServerReflectionInfo": Method("grpc_reflection", _reflect, public=True, streaming=True)}
