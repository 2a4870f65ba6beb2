"""The bodies of the /v1 routes. They describe the API; the busiest route writes its reply without them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from convserve.engine.graph import Graph
from convserve.models.model import Heatmap, Prediction
from convserve.models.preprocessing import Preprocessing


class Error(BaseModel):
    error: str = Field(description="One sentence that names the cause.")


class PredictQuery(BaseModel, frozen=True):
    top_k: int | None = Field(default=None, ge=1, description="5, or all the classes if there are fewer.")
    embedding: bool = False
    heatmap: bool = False


class ImageResult(BaseModel):
    predictions: list[Prediction]
    embedding: list[float] | None = Field(None, description="With `embedding=true`: the pooled features.")
    heatmap: Heatmap | None = Field(None, description="With `heatmap=true`: the top class's activation map.")


class Timing(BaseModel):
    decode: float
    queue: float
    inference: float


class PredictReply(BaseModel):
    model: str
    results: list[ImageResult] = Field(description="One for each image, in order.")
    timing_ms: Timing


class ChromeTrace(BaseModel):
    traceEvents: list[dict[str, Any]]


class Tensor(BaseModel):
    name: str
    datatype: Literal["FP32"] = "FP32"
    shape: list[int] = Field(description="-1 is the batch.")

    @classmethod
    def inputs(cls, graph: Graph) -> list[Self]:
        return [cls(name=value.name, shape=[-1, *value.shape[1:]]) for value in graph.inputs]

    @classmethod
    def outputs(cls, graph: Graph) -> list[Self]:
        return [cls(name=name, shape=[-1, *value.shape[1:]]) for name, value in graph.outputs.items()]


class ModelInfo(BaseModel):
    name: str
    format: str
    architecture: str | None
    device: str
    max_batch_size: int
    inputs: list[Tensor]
    outputs: list[Tensor]
    preprocessing: Preprocessing | None = Field(description="Null for a model that takes only tensors.")
    classes: int = Field(description="0 for a model that is not a classifier.")
    embedding: bool = Field(description="Whether predict can give embeddings.")
    heatmap: bool = Field(description="Whether predict can give heat maps.")


class ModelList(BaseModel):
    models: list[ModelInfo]


_FILE = {"type": "string", "format": "binary"}
IMAGES_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "required": ["file"],
                    "properties": {"file": {"type": "array", "minItems": 1, "items": _FILE}},
                }
            },
            "application/octet-stream": {"schema": _FILE},
            "application/json": {
                "schema": {
                    "type": "object",
                    "required": ["images"],
                    "additionalProperties": False,
                    "properties": {
                        "images": {
                            "type": "array",
                            "minItems": 1,
                            "items": {"type": "string", "contentEncoding": "base64"},
                        }
                    },
                }
            },
        },
    }
}
"""For OpenAPI. The routes read their bodies themselves, to apply the limits and ignore Content-Type."""

OR_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}


def parameters(query: type[BaseModel]) -> dict[str, Any]:
    """For OpenAPI, from a route that reads its model's name and its query itself."""
    fields = query.model_json_schema()["properties"]
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    return {"parameters": [name, *({"name": key, "in": "query", "schema": fields[key]} for key in fields)]}


def json_body(model: type[BaseModel], *, required: bool = True) -> dict[str, Any]:
    """Like `IMAGES_BODY`, for JSON. The definitions of nested models are written out in place."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    return {
        "requestBody": {"required": required, "content": {"application/json": {"schema": inline(schema)}}}
    }
