"""The standard reflection service, from which tools such as grpcurl learn the messages."""

from collections.abc import AsyncIterator
from typing import Any

from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from convserve.service.front_end.grpc.gateway import Call, Method
from convserve.service.front_end.grpc.protocol import HEALTH, INFERENCE, POOL, REFLECTION, parse

_servicer: Any = reflection.aio.ReflectionServicer([INFERENCE, HEALTH, REFLECTION], POOL)


async def _reflect(call: Call) -> None:
    async def requests() -> AsyncIterator[ServerReflectionRequest]:
        while (body := await call.uploads.read(call.context)) is not None:
            yield parse(ServerReflectionRequest, body)

    async for reply in _servicer.ServerReflectionInfo(requests(), call.context):
        await call.context.write(reply.SerializeToString())


METHODS = {"ServerReflectionInfo": Method("grpc_reflection", _reflect, public=True, streams=True)}
