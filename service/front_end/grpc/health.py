"""The standard health service, which Kubernetes, Envoy and gRPC's own load balancers use."""

import asyncio

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from convserve.service.front_end.grpc.call import Call
from convserve.service.front_end.grpc.gateway import Method
from convserve.service.front_end.grpc.protocol import INFERENCE, parse
from convserve.service.shared.errors import Refusal
from convserve.service.shared.state import ServerState

_LIVENESS = "liveness"
_WATCH_SECONDS = 0.1


def _health(state: ServerState, service: str) -> HealthCheckResponse:
    problems = {"": state.unready, INFERENCE: state.unready, _LIVENESS: state.fault}
    if service not in problems:
        return HealthCheckResponse(status="SERVICE_UNKNOWN")
    return HealthCheckResponse(status="NOT_SERVING" if problems[service] else "SERVING")


async def _service(call: Call) -> str:
    return str(parse(HealthCheckRequest, await call.read()).service[:200])


async def _check(call: Call) -> bytes:
    health = _health(call.registry.state, await _service(call))
    if health.status == HealthCheckResponse.SERVICE_UNKNOWN:
        raise Refusal(404, f"the service must be empty, {INFERENCE} or {_LIVENESS}")
    return health.SerializeToString()


async def _watch(call: Call) -> None:
    service, last_sent = await _service(call), None
    while True:
        if (health := _health(call.registry.state, service)) != last_sent:
            await call.context.write((last_sent := health).SerializeToString())
        await asyncio.sleep(_WATCH_SECONDS)


METHODS = {
    "Check": Method("grpc_health", _check, public=True),
    "Watch": Method("grpc_health", _watch, public=True, streaming=True),
}
