"""The part of Paddle's protobuf schema that inference files use. Parsers skip the fields left out."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DENSE_TENSOR = 7
DTYPES = {0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64"}

# Message -> field -> (number, type); [] marks a repeated field.
_MESSAGES = {
    "Program": {"blocks": (1, "Block[]")},
    "Block": {"variables": (3, "Variable[]"), "ops": (4, "Op[]")},
    "Variable": {"name": (1, "string"), "type": (2, "VariableType"), "persistable": (3, "bool")},
    "VariableType": {"kind": (1, "int32"), "dense": (3, "Dense")},
    "Dense": {"tensor": (1, "Tensor")},
    "Tensor": {"dtype": (1, "int32"), "shape": (2, "int64[]")},
    "Op": {
        "inputs": (1, "Slot[]"),
        "outputs": (2, "Slot[]"),
        "type": (3, "string"),
        "attributes": (4, "Attribute[]"),
    },
    "Slot": {"name": (1, "string"), "tensors": (2, "string[]")},
    "Attribute": {
        "name": (1, "string"),
        "int": (3, "int32"),
        "float": (4, "float"),
        "string": (5, "string"),
        "ints": (6, "int32[]"),
        "floats": (7, "float[]"),
        "bool": (10, "bool"),
        "long": (13, "int64"),
        "longs": (15, "int64[]"),
        "doubles": (16, "double[]"),
        "tensor": (17, "string"),
        "tensors": (18, "string[]"),
        "double": (19, "double"),
        "scalar": (20, "Scalar"),
        "scalars": (21, "Scalar[]"),
    },
    "Scalar": {"bool": (2, "bool"), "int": (3, "int64"), "double": (4, "double")},
}


def _message_classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            label = field_type.LABEL_OPTIONAL if kind == declared else field_type.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
ProgramMessage = _CLASSES["Program"]
TensorMessage = _CLASSES["Tensor"]
