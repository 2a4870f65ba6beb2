"""The protocol's JSON documents. Keys that we have no use for are ignored, as clients add their own."""

from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from convserve.service.front_end.http.schemas import Datatype, Tensor
from convserve.service.front_end.http.v2.arrays import loads
from convserve.service.front_end.results import describe_invalid
from convserve.service.shared.errors import Refusal

_MAX_VALUES = 1_000_000
"""The most values in a request, apart from its tensors' numbers. Parsed, tiny ones take 25 times their size."""

Size = Annotated[int, Field(ge=0, strict=True)]
Document = TypeVar("Document", bound=BaseModel)


def parse(kind: type[Document], text: bytes) -> Document:
    if sum(map(text.count, b"[{,")) > _MAX_VALUES:
        advice = "send flat or binary data, of numbers only"
        raise Refusal(413, f"the JSON has over {_MAX_VALUES:,} values outside its tensors' data: {advice}")
    try:
        return kind.model_validate(loads(text.removeprefix(b"\xef\xbb\xbf")))
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"the request is not valid JSON: {error}") from None
    except ValidationError as error:
        raise Refusal(400, describe_invalid(error.errors(include_input=False))) from None


class Live(BaseModel):
    live: bool


class Ready(BaseModel):
    ready: bool


class ModelReady(Ready):
    name: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class ConfigOutput(BaseModel):
    name: str
    data_type: str = Field(description="`TYPE_` and its datatype, or `TYPE_STRING` for `BYTES`.")
    dims: list[int] = Field(description="Without the batch.")


class ConfigInput(ConfigOutput):
    format: Literal["FORMAT_NCHW", "FORMAT_NHWC", "FORMAT_NONE"]


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[ConfigInput]
    output: list[ConfigOutput]
    dynamic_batching: dict[str, int]
    parameters: dict[str, dict[Literal["string_value"], str]] = Field(
        description="`metadata` has the ONNX file's own metadata, as a Python literal."
    )


class InputParameters(BaseModel):
    binary_data_size: Size | None = None


class Input(BaseModel):
    name: str
    shape: list[Size] = Field(max_length=16)
    datatype: Datatype
    parameters: InputParameters | None = None
    data: list[Any] | None = Field(
        default=None, description="Numbers in row-major order, flat or nested; or files in base64."
    )


class OutputParameters(BaseModel):
    """Those of `result` may also have `/predict`'s options."""

    model_config = ConfigDict(extra="allow")

    binary_data: bool | None = None
    classification: Size = Field(
        default=0, description="Return this many `value:index:label` strings instead."
    )


class RequestedOutput(BaseModel):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(BaseModel):
    """They may also have `/predict`'s options, for the output `result`."""

    model_config = ConfigDict(extra="allow")

    binary_data_output: bool = False
    timeout: Size = Field(default=0, description="In microseconds. It can shorten the server's deadline.")


class InferRequest(BaseModel):
    id: str | None = None
    parameters: RequestParameters | None = None
    inputs: list[Input] = Field(min_length=1, max_length=256)
    outputs: list[RequestedOutput] | None = Field(default=None, max_length=256)


class Output(BaseModel):
    name: str
    shape: list[int]
    datatype: Datatype
    parameters: InputParameters | None = None
    data: list[bool] | list[int] | list[float] | list[str] | None = None


class InferReply(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[Output]


class Duration(BaseModel):
    count: int
    ns: int


class BatchStats(BaseModel):
    batch_size: int
    compute_infer: Duration


class ModelStats(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since the epoch.")
    inference_count: int
    execution_count: int
    inference_stats: dict[str, Duration] = Field(description="By outcome and by stage, named as in Triton.")
    batch_stats: list[BatchStats]


class StatsReply(BaseModel):
    model_stats: list[ModelStats]


class IndexRequest(BaseModel):
    ready: bool = Field(default=False, description="List only the models that are serving.")


class IndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str


class LoadRequest(BaseModel):
    parameters: dict[str, Any] | None = None
