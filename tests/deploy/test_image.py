"""The Dockerfile's image, run as its own user on a read-only root."""

import os
import shutil
from contextlib import closing, contextmanager, suppress

import httpx
import psutil
import pytest

import convserve
from tests.deploy.containers import Builder
from tests.deploy.tools import attempt, background, free_ports, run
from tests.emulator import native
from tests.models.test_hub import hub, point_at  # noqa: F401
from tests.service.servers import PATIENCE, ROOT, Connected, picture, png, scores, wait_until

pytestmark = pytest.mark.deploy

BAKED = "timm/resnet18.a1_in1k"
COMPILE = """
from convserve.engine.cuda.device.compiler import Compiler
from convserve.engine.cuda.kernels import resample
from convserve.engine.cuda.targets import TARGETS

for target in TARGETS:
    print(Compiler(target.sm, driver=(12, 0)).code(resample.kernel(3))[1:4].decode())
"""


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.fail("building and entering an image needs root: run `make test-image`", pytrace=False)
    with closing(Builder(tmp_path_factory.mktemp("image"))) as builder:
        yield builder


@pytest.fixture(scope="module")
def image(builder):
    return builder.build("plain")


@pytest.fixture(scope="module")
def baked(builder):
    return builder.build("baked", MODEL=BAKED)


@pytest.fixture
def cache(tmp_path, tiny):
    """A volume that holds the model /cache/tiny."""
    shutil.copytree(tiny, tmp_path / "tiny")
    run("chmod", "-R", "a+rX", tmp_path)
    return tmp_path


class Container(Connected):
    def __init__(self, image, cache, **environment):
        (port,) = free_ports(1)
        self._image, self._cache = image, cache
        self._environment = {"CONVSERVE_HOST": "127.0.0.1", "CONVSERVE_PORT": port, **environment}
        self.connect(f"http://127.0.0.1:{port}")

    def command(self, *arguments):
        return self._image.command(self._cache, *arguments, **self._environment)

    def healthy(self):
        _, *check = self._image.config["Healthcheck"]["Test"]
        return attempt(*self.command(*check)).returncode == 0

    @contextmanager
    def running(self):
        with background(
            *self.command(*self._image.config["Entrypoint"], *self._image.config["Cmd"])
        ) as parent:

            def ready():
                assert parent.poll() is None
                with suppress(httpx.TransportError):
                    return self.probe("ready") == 200

            wait_until(ready)
            yield parent
        self.disconnect()


def test_it_is_under_a_gigabyte_and_has_no_compiler(builder, image, baked):
    print(
        f"On {builder.base}: {image.unpacked_bytes / 1e6:.0f} MB, and {baked.unpacked_bytes / 1e6:.0f} MB baked"
    )
    assert image.unpacked_bytes < baked.unpacked_bytes < 1e9
    programs = {path.name for path in image.root.glob("**/bin/*")}
    assert "convserve" in programs
    assert not programs & {"cc", "gcc", "g++", "nvcc"}


def test_it_decodes_and_resizes_natively(image, cache):
    run(*image.command(cache, "python", "-c", "import simplejpeg, convserve.engine.resizing._native"))


def test_it_has_the_ocr_extra(image, cache):
    check = "from convserve.engine.ocr_extra import require_ocr_extra; require_ocr_extra('the image')"
    run(*image.command(cache, "python", "-c", check))


def test_the_nvidia_runtime_is_asked_for_cuda(image):
    assert image.environment["NVIDIA_VISIBLE_DEVICES"] == "all"
    assert "compute" in image.environment["NVIDIA_DRIVER_CAPABILITIES"].split(",")
    assert image.environment["CONVSERVE_HOST"] == "0.0.0.0"


def test_it_serves_on_the_cpu_as_its_user_and_drains_on_sigterm(image, cache, expected):
    container = Container(image, cache, CONVSERVE_MODELS="/cache/tiny", CONVSERVE_GRACE=3)
    assert not container.healthy()
    with container.running() as parent:
        (server,) = psutil.Process(parent.pid).children()
        assert set(server.uids()) == {65532}
        assert container.healthy()
        assert container.get("/v1/models/tiny").json()["device"] == "cpu"
        assert container.get("/").status_code == 200

        server.terminate()
        wait_until(lambda: container.probe("ready") == 503)
        (result,) = container.predict(png(), top_k=10).json()["results"]
        assert scores(result) == expected(picture())
        assert not container.healthy()
        assert parent.wait(PATIENCE) == 0
    assert not (cache / "Microsoft").exists()  # where onnxruntime's telemetry would queue up


def test_only_the_cache_can_be_written_to(image, cache):
    run(*image.command(cache, "touch", "/cache/file"))
    assert (cache.stat().st_gid, cache.stat().st_mode & 0o777) == (0, 0o775)  # for `--user`, and OpenShift
    assert "Read-only file system" in attempt(*image.command(cache, "touch", "/tmp/file")).stderr


def test_it_compiles_a_kernel_for_every_target_with_nothing_but_its_contents(image, cache):
    assert set(run(*image.command(cache, "python", "-c", COMPILE)).split()) == {"ELF"}


def test_what_is_left_of_cupy_runs_a_network_on_an_emulated_gpu(image, cache, emulator):
    check = "-m", "tests.emulator", "-m", "convserve", "check", "--no-tune"
    # The image has no compiler to build the emulator with, so it gets the one that this run has built.
    native.runtime()
    shutil.copytree(ROOT / "tests/emulator", cache / "tests/emulator")
    libraries = cache / native.cache_folder().name
    libraries.mkdir()
    for library in native.cache_folder().glob("*.so"):
        shutil.copy(library, libraries)
    run("chmod", "-R", "a+rwX", cache)
    run(*image.command(cache, "python", *check, "/cache/tiny", PYTHONPATH="/cache"), timeout=300)
    assert list(libraries.glob("ptx/*"))  # the kernels were compiled in the image


def test_it_downloads_into_the_cache(image, cache, hub):  # noqa: F811
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    run(*image.command(cache, "convserve", "summary", "acme/tiny", HF_ENDPOINT=endpoint))
    assert list(cache.glob("huggingface/hub/*/snapshots/*/model.safetensors"))


def test_a_baked_model_serves_with_an_empty_cache_and_no_hub(baked, tmp_path):
    assert baked.environment["HF_HUB_OFFLINE"] == "1"
    container = Container(baked, tmp_path)
    with container.running():
        (result,) = container.predict(png(), BAKED.partition("/")[2]).json()["results"]
    (wanted,) = convserve.load(BAKED, device="cpu").predict([picture()])
    assert [entry["label"] for entry in result["predictions"]] == [each.label for each in wanted]
    assert [entry["score"] for entry in result["predictions"]] == pytest.approx(
        [each.score for each in wanted], abs=1e-5
    )
