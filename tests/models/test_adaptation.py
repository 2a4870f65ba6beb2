"""Moving statistics after several batches, against PyTorch's training mode."""

from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from convserve.engine import ops
from convserve.engine.batch_statistics import MovingStatistics, batch_norms, measuring
from convserve.engine.devices import Options, open_backend
from convserve.engine.tracer import Tracer
from convserve.models.formats.readers import read_checkpoint
from convserve.service.cli import main

pytestmark = pytest.mark.oracle
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

from benchmarks.random_weights import random_timm_model, save  # noqa: E402

each_device = pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-4), ("cuda", 5e-3)])


def assert_statistics(actual, layer, tolerance, name=""):
    """Each variance on its own scale, and each mean on that of its channel, since it may lie at zero."""
    mean, variance = layer.running_mean.numpy(), layer.running_var.numpy()
    errors = np.abs(actual[0] - mean) / np.sqrt(mean**2 + variance), np.abs(actual[1] / variance - 1)
    assert np.max(errors) <= tolerance, name


@each_device
@pytest.mark.parametrize("shape", [(5,), (9, 31), (12, 9, 7), (11, 3, 6, 5)], ids=str)
def test_a_single_layer_of_any_rank(gpu, shape, device, tolerance):
    layer = [torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d][max(len(shape) - 2, 0)](
        shape[0]
    )
    layer.double()
    ones, tracer = np.ones(shape[0], np.float32), Tracer()
    y = tracer.apply("norm", ops.BatchNorm(ones, 0 * ones, 0 * ones, ones), tracer.input("x", (1, *shape)))
    moving, graph = MovingStatistics(tracer.graph({"y": y}), 0.9), measuring(tracer.graph({"y": y}))
    with closing(open_backend(graph, None, Options(device, 6, tune=False))) as backend:
        for count in 6, 5, 6, 2:
            x = np.random.default_rng(count).normal(3, 2, (count, *shape)).astype(np.float32)
            layer(torch.from_numpy(x).double())
            moving.update(graph, backend.run({"x": x}))
    assert_statistics(moving["norm"], layer, tolerance)


def photos_in(folder, count):
    folder.mkdir()
    for number in range(count):
        cells = np.random.default_rng(number).integers(0, 256, (6 + 5 * number, 8 + 5 * number, 3), np.uint8)
        Image.fromarray(cells).resize((120, 90)).save(folder / f"{number:02}.png")
    return sorted(folder.iterdir())


@each_device
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_100", "mobilenetv3_large_100"])
def test_a_whole_network_and_timm_opens_the_result(gpu, tmp_path, name, device, tolerance):
    model = random_timm_model(name)
    source, photos = save(model, tmp_path / "source"), photos_in(tmp_path / "photos", 11)
    flags = f"--output={tmp_path / 'adapted'}", "--batch-size=4", "--input-size=3,64,64", "--no-tune"
    assert main(["adapt", str(source), str(tmp_path / "photos"), f"--device={device}", *flags]) == 0

    config = timm.data.resolve_data_config({"input_size": (3, 64, 64)}, model=model)
    x = torch.stack([timm.data.create_transform(**config)(Image.open(photo)) for photo in photos])
    norms = {key: layer for key, layer in model.named_modules() if isinstance(layer, torch.nn.BatchNorm2d)}
    for layer in norms.values():
        layer.train().momentum = 0.1
    with torch.no_grad():
        for batch in x.double().split(4):
            model.double()(batch)
    adapted = timm.create_model(f"local-dir:{tmp_path / 'adapted'}", pretrained=True).state_dict()
    for key, layer in norms.items():
        actual = [adapted[f"{key}.running_{part}"].numpy() for part in ("mean", "var")]
        assert_statistics(actual, layer, tolerance, key)


def test_convnext_has_nothing_to_adapt(tmp_path, capsys):
    source = save(random_timm_model("convnext_atto"), tmp_path / "source")
    assert main(["adapt", str(source), str(photos_in(tmp_path / "photos", 1)[0]), "--dry-run"]) == 1
    assert capsys.readouterr().err.endswith("the model has no batch norm to adapt\n")


def test_a_converted_checkpoint_keeps_its_batch_norms(tmp_path):
    import torchvision

    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "best.pth")
    converted = tmp_path / "converted"
    flags = "--arch=torchvision/resnet18", "--preprocess=pretrained", f"--output={converted}"
    assert main(["convert", str(tmp_path / "best.pth"), *flags]) == 0
    photos = map(str, photos_in(tmp_path / "photos", 2))
    assert main(["adapt", str(converted), *photos, "--device=cpu", f"--output={tmp_path / 'adapted'}"]) == 0
    norms = batch_norms(read_checkpoint(tmp_path / "adapted").graph)
    assert len(norms) == 20
    assert all(op.mean.any() and not op.bias.any() for op in norms.values())
