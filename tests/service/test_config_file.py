"""`--config FILE`."""

import re

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.service.cli import main
from convserve.service.settings import SettingsError
from convserve.service.shared.catalog import Catalog
from tests.service.servers import ROOT, ServerThread, encode, picture, png, refusal, scores
from tests.service.test_settings import read

TWO = """
max-queue: 50
timeout: 10
models:
  - timm/plain
  - {name: birds, source: runs/7, timeout: 60, precision: fp32, max-batch-size: 4, input-size: [[3, 8, 16], "3,16,8"]}
"""


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """Gives the settings of a file's text, with any flags and variables."""
    monkeypatch.chdir(tmp_path)

    def settings(text, *flags, **variables):
        (tmp_path / "c.yaml").write_bytes(text.encode("latin-1"))
        return read("--config=c.yaml", *flags, **variables)

    return settings


def limits(settings):
    return settings.max_batch_size, settings.max_queue, settings.timeout


def test_a_models_entry_wins_over_the_top_of_the_file(configured):
    settings = configured(TWO)
    assert Catalog(settings).at_start == {"plain": "timm/plain", "birds": "runs/7"}
    assert limits(settings.of("plain")) == limits(settings) == (32, 50, 10)
    birds = settings.of("birds")
    assert limits(birds) == (4, 50, 60)
    assert (birds.input_size, birds.other_input_sizes) == ((3, 8, 16), [(3, 16, 8)])
    assert (settings.of("plain").precision, birds.precision) == ("auto", "fp32")
    assert settings.longest_timeout == 60


def test_flags_and_variables_win_over_both(configured):
    settings = configured(TWO, "--timeout=5", "--input-size=3,9,9", CONVSERVE_MAX_BATCH_SIZE="2")
    birds = settings.of("birds")
    assert limits(birds) == limits(settings) == (2, 50, 5)
    assert (birds.input_size, birds.other_input_sizes) == ((3, 9, 9), ())
    assert not configured("allow-load: true", CONVSERVE_ALLOW_LOAD="0").allow_load


def test_models_on_the_command_line_replace_the_list_and_keep_their_options(configured):
    settings = configured(TWO + "  - {name: fish, max-queue: 3}", "birds=runs/8", "runs/fish")
    assert Catalog(settings).at_start == {"birds": "runs/8", "fish": "runs/fish"}
    assert (settings.of("birds").timeout, settings.of("fish").max_queue) == (60, 3)


def test_an_entry_may_be_for_a_model_that_a_client_will_load(configured):
    settings = configured("{allow-load: yes, model-dir: ., models: [{name: later, timeout: 1}]}")
    assert (list(settings.models), settings.of("later").timeout) == ([], 1)


@pytest.mark.parametrize("text", ["", "# nothing yet", "models: []"])
def test_a_file_that_names_no_model_leaves_the_default(configured, text):
    assert configured(text).models == read().models


def test_values_are_read_as_written_and_not_as_yaml_guesses(configured):
    settings = configured("{api-key: 0123, port: 010, timeout: 1e1, models: [{name: no, source: 1.10}]}")
    assert (settings.api_key, settings.port, settings.timeout) == ("0123", 10, 10)
    assert Catalog(settings).at_start == {"no": "1.10"}


def test_entries_can_share_options_through_an_anchor(configured):
    settings = configured(
        "models: [&a {source: a, timeout: 1, max-queue: 2}, {<<: *a, source: b, timeout: 3}]"
    )
    assert limits(settings.of("b")) == (32, 2, 3)


def test_the_manuals_example_is_valid(configured):
    (text,) = re.findall(r"(?s)```yaml\n(host:.*?)```", (ROOT / "docs/operations.md").read_text())
    settings = configured(text)
    assert list(Catalog(settings).at_start) == ["resnet50.a1_in1k", "birds", "yolo11n"]
    assert (len(settings.cors_origin), settings.of("birds").input_size) == (2, (3, 320, 320))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("port: 1\nmax_queue: 4", "2: max_queue is not an option: did you mean max-queue?"),
        ("zzz: 4", "1: zzz is not an option: there are host, port"),
        ("config: other.yaml", "1: config is not an option"),
        ("port: 1\nport: 2", "2: port is given twice"),
        ("timeout: 30s", "1: timeout must be a number of at least 0.001, not '30s'"),
        ("api-key:", "1: api-key has no value"),
        ("api-key: null", "1: api-key has no value"),
        ("api-key: ''", "1: api-key must be some text"),
        ("api-key: [a, b]", "1: api-key must be one value, not a list"),
        ("api-key: !env KEY", "1: api-key has a tag"),
        ("- a", "1: the file must be a mapping"),
        ("models: {birds: runs/7}", "1: models must be a list"),
        ("models:\n- a\n- source: b\n  max-queue: 0", "4: models[1].max-queue must be a whole number"),
        ("models: [{source: a, port: 1}]", "1: models[0].port is an option of the whole server"),
        ("models: [{sorce: a}]", "1: models[0].sorce is not an option: did you mean source?"),
        ("models: [{timeout: 1}]", "1: models[0] needs a source"),
        ("models: ['']", "1: models[0] needs a source"),
        ("models: [a, {name: b}]", "1: models[1] needs a source, since no other model is named b"),
        ("models: [a/best, {source: b/best}]", "1: models[1] is a second model named best"),
        ("models: [{source: a, input-size: [8, 8]}]", "1: models[0].input-size must be channels, height"),
        ("models: [{source: a, input-size: [[3,8,8], [9]]}]", "1: models[0].input-size[1] must be channels"),
        (
            "models: [{source: a, input-size: [[3,8,8], [1,9,9]]}]",
            "1: models[0].input-size must be at most 8",
        ),
        ("port: 1\n\thost: a", "2: this is not valid YAML"),
        ("port: 1\n---\nport: 2", "2: this is not valid YAML"),
        ("\xff\xd8\xff\xe0", " is not a YAML file"),
    ],
)
def test_a_mistake_is_refused_by_its_line_and_key(configured, text, complaint):
    with pytest.raises(SettingsError, match=rf"^c\.yaml:?{re.escape(complaint)}"):
        configured(text)


@pytest.mark.parametrize("text", ["---\n# port: 1\n", "cors-origin: []"])
def test_an_empty_document_or_list_of_origins_sets_nothing(configured, text):
    assert configured(text) == configured("")


def test_a_complaint_does_not_quote_the_line_with_the_key(configured):
    with pytest.raises(SettingsError, match="not valid YAML") as error:
        configured("api-key: hush: hush")
    assert "hush" not in str(error.value)


def test_a_name_that_fits_in_no_url_is_refused(configured):
    with pytest.raises(SettingsError, match="'a/b' cannot be a model's name"):
        Catalog(configured("models: [{name: a/b, source: c}]"))


def test_a_missing_file_is_one_line_and_status_2(tmp_path, capsys):
    assert main(["serve", "--config", str(tmp_path / "c.yaml")]) == 2
    assert capsys.readouterr().err.endswith("c.yaml: No such file or directory\n")


def test_each_model_serves_with_its_own_options(configured, tiny, expected, caplog):
    text = f"""
        models:
          - {tiny}
          - {{name: hasty, source: {tiny}, timeout: 0.05}}
          - {{name: own, source: {tiny}, max-batch-size: 2, max-queue: 1, input-size: [[3,32,64], [3,64,32]]}}
    """
    settings = configured(text)
    with ServerThread(
        *map("=".join, settings.models), model_options=settings.model_options, max_batch_size=3
    ) as server:
        assert [server.model(name).backend.max_batch_size for name in ("tiny", "own")] == [3, 2]

        wide = picture(size=(128, 64))
        (result,) = server.predict(encode(wide), "own", top_k=10).json()["results"]
        assert scores(result) == expected(wide, convserve.load(tiny, "cpu", input_size=(3, 32, 64)))

        # Every further size is cropped as the first's shorter side is, from 36 pixels to 32.
        tall = picture(size=(64, 128))
        pixels = np.asarray(tall.resize((36, 72), Image.Resampling.BICUBIC).crop((2, 4, 34, 68))) / 255
        tensor = ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None]
        odds = np.exp(convserve.load(tiny, "cpu", input_size=(3, 64, 32)).run({"input": tensor})["logits"][0])
        (result,) = server.predict(encode(tall), "own", top_k=10).json()["results"]
        assert scores(result) == pytest.approx(odds / odds.sum(), abs=1e-5)
        assert "--input-size" not in caplog.text

        server.gate("hasty")
        assert "deadline of 0.05 s" in refusal(server.predict(png(), "hasty"), 504)
        server.wait_for_queue(0)

        gates = [server.occupy("tiny"), server.gate_decoders()]
        waiting = [server.predict_later(png(), name) for name in ("tiny", "tiny", "own")]
        server.wait_for_queue(3)
        assert "its queue of 1 requests is full" in refusal(server.predict(png(), "own"), 503)
        for gate in gates:
            gate.open()
        assert [reply.result().status_code for reply in waiting] == [200] * 3
