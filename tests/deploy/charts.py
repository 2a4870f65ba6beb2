"""Renders the chart, and starts the server as a rendered container would."""

import json

import yaml

from tests.deploy.tools import run
from tests.service.servers import ROOT, ServerProcess

CHART = ROOT / "deploy/chart"
NAMESPACE = "vision"


def helm_input(values):
    """For `--values -`."""
    return json.dumps({"image": {"repository": "example/convserve"}, **values})


def render(**values):
    """The objects, by kind."""
    text = run(
        "helm", "template", "convserve", CHART, "-n", NAMESPACE, "--values=-", input=helm_input(values)
    )
    return {item["kind"]: item for item in yaml.safe_load_all(text)}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def mounted(folder, objects):
    """The pod's container, with the ConfigMap's files in `folder`, and its arguments pointing there."""
    pod, files = pod_of(objects), objects["ConfigMap"]
    (container,) = pod["containers"]
    (volume,) = (
        each for each in pod["volumes"] if each.get("configMap") == {"name": files["metadata"]["name"]}
    )
    (path,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume["name"])
    for name, text in files["data"].items():
        (folder / name).write_text(text)
    return container | {"args": [text.replace(path, str(folder)) for text in container["args"]]}


def start(folder, container, secrets=None, port=0, environment=None, **options):
    """With the container's arguments and variables, but on loopback. `secrets` is by Secret, then by key."""
    variables = {"XDG_CACHE_HOME": str(folder), **(environment or {})}
    for entry in container.get("env") or []:
        source = entry.get("valueFrom", {}).get("secretKeyRef")
        variables[entry["name"]] = secrets[source["name"]][source["key"]] if source else entry["value"]
    command, *arguments = container["args"]
    assert command == "serve"
    return ServerProcess(
        folder, *arguments, "--host=127.0.0.1", f"--port={port}", environment=variables, **options
    )
