import onnx
import onnx.parser
import pytest

import convserve
from tests.models.checkpoints import save_tiny_resnet


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a ten-class ResNet for 32×32 images, whose default name is `tiny`."""
    return save_tiny_resnet(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def library(tiny):
    """The same model without a server."""
    return convserve.load(tiny, device="cpu")


@pytest.fixture(scope="session")
def expected(library):
    """Gives the library's scores for an image, by class."""

    def scores(image, model=library):
        predictions = sorted(model.predict([image], top_k=10)[0], key=lambda prediction: prediction.index)
        return pytest.approx([prediction.score for prediction in predictions], abs=1e-5)

    return scores


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """An ONNX file, named `pair`, with two inputs, two outputs and no preprocessing."""
    path = tmp_path_factory.mktemp("models") / "pair.onnx"
    text = """
        <ir_version: 8, opset_import: ["" : 17]>
        pair (float[N, 2, 3] a, float[N, 2, 3] b) => (float[N, 2, 3] sum, float[N, 2, 3] product) {
            sum = Add(a, b)
            product = Mul(a, b)
        }
    """
    onnx.save(onnx.parser.parse_model(text), path)
    return path
