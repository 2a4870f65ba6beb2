"""The messages of `inference.proto`, from the descriptors that `make protocol` compiles it to.

They have their own descriptor pool, because in the default pool their names would clash with those of Triton's or
KServe's client. Generated code would also tie us to one version of protobuf.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from convserve.engine.errors import InputError

POOL = DescriptorPool()
"""Everything that the server offers, as reflection shows it."""
POOL.Add(FileDescriptorSet.FromString((files(__package__) / "inference.binpb").read_bytes()).file[0])
POOL.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)
POOL.AddSerializedFile(reflection_pb2.DESCRIPTOR.serialized_pb)

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"
REFLECTION = "grpc.reflection.v1alpha.ServerReflection"


class NotAMessage(InputError):
    def __init__(self) -> None:
        super().__init__("the request is not a valid message for this method")


@cache
def message(name: str) -> Any:
    """A message's class, by its full name."""
    return GetMessageClass(POOL.FindMessageTypeByName(name))


def parse(kind: Any, body: bytes) -> Any:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise NotAMessage from None
