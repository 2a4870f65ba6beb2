import subprocess
import sys

import pytest
import yaml

from convserve.service.cli.arguments import parser
from convserve.service.cli.serve import read_settings
from convserve.service.settings import OPTIONS, Settings, SettingsError, flag
from convserve.service.shared.catalog import Catalog


def read(*arguments, **environment):
    return read_settings(vars(parser().parse_args(["serve", *arguments])), environment)


def test_the_defaults_serve_resnet_50_on_loopback_with_loading_off():
    settings = read()
    assert list(settings.models) == ["timm/resnet50.a1_in1k"]
    assert (settings.host, settings.port, settings.allow_load) == ("127.0.0.1", 8000, False)
    assert (settings.max_queue, settings.max_body_bytes, settings.max_pixels) == (128, 32 * 2**20, 64_000_000)
    assert (settings.timeout, settings.grace) == (30, 2)


def test_every_option_is_a_flag_and_a_variable(tmp_path):
    (tmp_path / "empty.yaml").touch()
    special = {
        "config": str(tmp_path / "empty.yaml"),
        "device": "cuda:7",
        "jpeg": "host",
        "precision": "fp32",
        "root_path": "/vision",
        "cors_origin": "https://shop.example",
        "input_size": "3,64,48",
        "model_dir": str(tmp_path),
        "log_format": "json",
        "log_level": "error",
    }
    flags, variables = ["a", "b=c"], {"CONVSERVE_MODELS": "a b=c"}
    for option in OPTIONS:
        is_switch = option.default is False
        variables[f"CONVSERVE_{option.name.upper()}"] = text = (
            "true" if is_switch else special.get(option.name, "7")
        )
        flags += [flag(option.name)] if is_switch else [flag(option.name), text]
    settings = read(*flags)
    assert settings == read(**variables)
    assert all(getattr(settings, option.name) != option.default for option in OPTIONS)
    assert settings.input_size == (3, 64, 48)

    written = {
        name.removeprefix("CONVSERVE_").lower().replace("_", "-"): text for name, text in variables.items()
    }
    del written["config"]
    (tmp_path / "all.yaml").write_text(yaml.dump(written | {"models": ["a", "b=c"]}))
    from_file = read("--config", str(tmp_path / "all.yaml"))
    assert [
        option.name for option in OPTIONS if vars(from_file)[option.name] != vars(settings)[option.name]
    ] == ["config"]
    assert Catalog(from_file).at_start == Catalog(settings).at_start


def test_a_flag_wins_over_its_variable():
    settings = read("a", "--port", "1", CONVSERVE_PORT="2", CONVSERVE_MODELS="b")
    assert (settings.models, settings.port) == (["a"], 1)


def test_origins_add_up_and_are_written_as_a_browser_sends_them():
    settings = read("--cors-origin=HTTPS://Shop.example:443/, http://[::1]:443", "--cors-origin=*")
    assert settings.cors_origin == ["https://shop.example", "http://[::1]:443", "*"]


@pytest.mark.parametrize(("given", "kept"), [("/", ""), ("/ml/vision/", "/ml/vision")])
def test_a_prefix_loses_its_last_slash(given, kept):
    assert read("--root-path", given).root_path == kept


def test_the_port_variable_that_kubernetes_injects_is_ignored():
    assert read(CONVSERVE_PORT="tcp://10.96.0.7:80", CONVSERVE_SERVICE_PORT="80").port == 8000


def test_variables_may_be_empty_false_or_end_in_a_line_break():
    settings = read(CONVSERVE_TIMEOUT="", CONVSERVE_NO_TUNE="False", CONVSERVE_API_KEY="secret\n")
    assert (settings.timeout, settings.no_tune, settings.api_key) == (30, False, "secret")


def test_models_in_a_variable_are_separated_by_spaces_or_commas():
    models = read(CONVSERVE_MODELS='a/b@v1, c=/m/#1\n"d=/my models/x,y" C:\\m').models
    assert models == ["a/b@v1", "c=/m/#1", "d=/my models/x,y", "C:\\m"]


@pytest.mark.parametrize(
    ("variable", "text", "complaint"),
    [
        ("CONVSERVE_PORT", "70000", "from 0 to 65535"),
        ("CONVSERVE_MAX_QUEUE", "0", "whole number of at least 1"),
        ("CONVSERVE_TIMEOUT", "30s", "a number"),
        ("CONVSERVE_TIMEOUT", "nan", "a number"),
        ("CONVSERVE_TIMEOUT", "inf", "a number"),
        ("CONVSERVE_ALLOW_LOAD", "maybe", "one of 1, true"),
        ("CONVSERVE_DEVICE", "gpu", "auto, cpu, cuda or cuda:N"),
        ("CONVSERVE_INPUT_SIZE", "224", "3,224,224"),
        ("CONVSERVE_MODEL_DIR", "no/such/folder", "a folder that exists"),
        ("CONVSERVE_ROOT_PATH", "vision", "a path such as /vision"),
        ("CONVSERVE_ROOT_PATH", "//other.example", "a path such as /vision"),
        ("CONVSERVE_CORS_ORIGIN", "shop.example", "https://shop.example"),
        ("CONVSERVE_CORS_ORIGIN", "https://shop.example/cart", "no path"),
        ("CONVSERVE_MODELS", '"a', "quotation mark"),
    ],
)
def test_a_bad_value_is_refused_by_name(variable, text, complaint):
    with pytest.raises(SettingsError, match=f"{variable} .*{complaint}"):
        read(**{variable: text})


def test_an_empty_key_on_the_command_line_does_not_leave_the_server_open(capsys):
    with pytest.raises(SystemExit, match="2"):
        read("--api-key", "")
    assert "--api-key: must be some text" in capsys.readouterr().err


def test_a_model_folder_needs_loading_to_be_on_and_starts_empty(tmp_path):
    with pytest.raises(SettingsError, match="--allow-load"):
        read("--model-dir", str(tmp_path))
    assert not read("--model-dir", str(tmp_path), "--allow-load").models


def test_models_are_named_by_their_last_part_unless_a_name_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    arguments = ["timm/resnet18.a1_in1k@main", "birds=runs/7", "m/net.onnx", "runs/wd=2/best", "lr=0.1"]
    assert Catalog(Settings(arguments)).at_start == {
        "resnet18.a1_in1k": "timm/resnet18.a1_in1k@main",
        "birds": "runs/7",
        "net": "m/net.onnx",
        "best": "runs/wd=2/best",
        "lr=0.1": "lr=0.1",
    }


@pytest.mark.parametrize("models", [["a/best", "b/best"], ["=a/b"], ["stats=a/b"], ["a\nb=a/b"]])
def test_names_that_clash_or_fit_in_no_url_are_refused(models):
    with pytest.raises(SettingsError, match="NAME="):
        Catalog(Settings(models))


def test_the_command_is_defined_without_the_web_stack():
    program = (
        "import sys, convserve.service.cli.serve; print({'fastapi', 'pydantic', 'uvicorn'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
