"""Every command and its flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from convserve.service.cli import terminal
from convserve.service.settings import (
    DEFAULT_MODEL,
    OPTIONS,
    count,
    counts,
    flag,
    fraction,
    matching,
    origins,
    switch,
)
from convserve.version import VERSION

_arch = matching(r"sm_[0-9]{2,3}", "an architecture such as sm_90")
# Insisting on the suffix keeps `--embeddings *.jpg` from overwriting a photo.
_npy_file = matching(r".+\.npy", "a file name that ends in .npy", Path)
_png_file = matching(r".+\.png", "a file name that ends in .png", Path)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.notice(f"error: {message} (see {self.prog} --help)")
        self.exit(2)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Also takes flags between a command's images or models, where argparse would end the list."""
    args, others = (top := parser()).parse_known_args(argv)
    name = next((name for name in ("images", "models") if name in args), None)
    if name and not any(other.startswith("-") for other in others):
        setattr(args, name, [*getattr(args, name), *others])
    elif others:
        top.error(f"unrecognized arguments: {' '.join(others)}")
    return args


def parser() -> argparse.ArgumentParser:
    """The parser of every command. What it parses has `run`, the name of the command's function."""
    top = _Parser(prog="convserve", description="Serve a convolutional network from fused CUDA kernels.")
    top.add_argument("--version", action="version", version=f"convserve {VERSION}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: str, help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        added.set_defaults(run=f"convserve.service.cli.{run}:{name}")
        return added

    def model_command(name: str, module: str, help: str, *options: str) -> argparse.ArgumentParser:
        added = command(name, module, help)
        added.add_argument("model", metavar="MODEL", help="a Hugging Face id (ID[@REVISION]), folder or file")
        _add_options(added, "input_size", *options)
        return added

    running = "device", "precision", "jpeg", "no_tune", "no_check"

    serve = command("serve", "serve", "serve models over HTTP")
    serve.epilog = "Every option is also a variable: CONVSERVE_MODELS, CONVSERVE_MAX_QUEUE, and so on."
    sources = f"a Hugging Face id, a folder or a file (default: {DEFAULT_MODEL})"
    serve.add_argument("models", nargs="*", metavar="[NAME=]MODEL", help=sources)
    _add_options(serve, *(option.name for option in OPTIONS), defaults=False)  # a variable may still set them

    predict = model_command(
        "predict", "predict", "find classes, boxes, masks or embeddings in images", *running, "max_batch_size"
    )
    predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="subfolders are searched too")
    predict.add_argument("--top-k", type=count, default=5, metavar="K", help="classes shown (default: 5)")
    predict.add_argument(
        "--threshold", type=float, metavar="SCORE", help="that a box, or a pixel of a mask, must exceed"
    )
    predict.add_argument("--iou", type=float, help="of two boxes that overlap by more, the worse is dropped")
    predict.add_argument("--max-detections", type=count, metavar="N", help="boxes for each image, at most")
    forms = predict.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="a line of JSON for each image")
    forms.add_argument("--csv", action="store_true", help="a row of CSV for each class, box or segment")
    predict.add_argument(
        "--draw", type=Path, metavar="DIR", help="also save each photo with its boxes or mask"
    )
    predict.add_argument(
        "--embeddings",
        type=_npy_file,
        metavar="NAME.npy",
        help="also save the embeddings, a row for each image, and the rows' files in NAME.files.json",
    )

    evaluate = model_command(
        "eval", "evaluate", "measure a classifier's accuracy", *running, "max_batch_size"
    )
    evaluate.set_defaults(run="convserve.service.cli.evaluate:evaluate")
    evaluate.add_argument("folder", metavar="FOLDER", help="with a subfolder of images for each class")
    evaluate.add_argument("--json", action="store_true", help="JSON in place of the tables")

    adapt = model_command(
        "adapt", "adapt", "fit a model's batch norms to unlabelled photos", "device", "no_tune", "no_check"
    )
    adapt.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="subfolders are searched too")
    adapt.add_argument(
        "--output", type=Path, metavar="DIR", help="a new or empty folder, for the adapted model"
    )
    adapt.add_argument("--force", action="store_true", help="replace the model in a folder that is not empty")
    adapt.add_argument("--dry-run", action="store_true", help="only report the drift")
    adapt.add_argument("--batch-size", type=count, default=32, metavar="N", help="(default: 32)")
    adapt.add_argument(
        "--momentum",
        type=fraction,
        default=0.9,
        help="the old statistics' share at each batch (default: 0.9)",
    )
    adapt.add_argument("--shuffle", action="store_true", help="mix the photos, for a folder sorted by class")
    adapt.add_argument("--json", action="store_true", help="JSON in place of the table")

    explain = model_command(
        "explain",
        "explain",
        "map the parts of a photo that speak for a class",
        "device",
        "precision",
        "no_tune",
        "no_check",
    )
    explain.set_defaults(jpeg="host")
    explain.add_argument("image", metavar="IMAGE")
    explain.add_argument("--target", metavar="CLASS", help="an index or a label (default: the top class)")
    explain.add_argument(
        "--layer", help="a layer or block of the summary (default: the last before the head)"
    )
    explain.add_argument(
        "--method", choices=["gradcam", "saliency"], default="gradcam", help="(default: gradcam)"
    )
    explain.add_argument(
        "--output", type=_png_file, metavar="NAME.png", help="also save the map over the photo"
    )
    explain.add_argument("--json", action="store_true", help="JSON in place of the sketch")

    convert = command("convert", "convert", "convert a PyTorch model to a folder that serves without PyTorch")
    convert.add_argument(
        "source",
        metavar="SOURCE",
        help="a timm or transformers hub id or folder, or a checkpoint with --arch",
    )
    convert.add_argument("--output", type=Path, required=True, metavar="DIR", help="the folder to write")
    convert.add_argument("--arch", metavar="LIBRARY/NAME", help="timm/NAME or torchvision/NAME")
    convert.add_argument("--labels", type=Path, metavar="FILE", help="the classes' names, as text or JSON")
    convert.add_argument(
        "--weights", metavar="KEY", help="which to take, if a checkpoint has several (default: the averaged)"
    )
    convert.add_argument(
        "--preprocess",
        metavar="HOW",
        help="how training prepared its photos, if the checkpoint doesn't record it: stretch for Resize((s, s)), "
        "crop for Resize(s / 0.875) then CenterCrop(s), pretrained for the library's own, or a SETTINGS.json",
    )
    convert.add_argument(
        "--force", action="store_true", help="replace the model in a folder that isn't empty"
    )
    _add_options(convert, "input_size")

    summary = model_command("summary", "reports", "list a model's layers, shapes, parameters and MACs")
    plan = model_command(
        "plan", "reports", "list the fused launches that a GPU would run; needs no GPU", "precision"
    )
    plan.add_argument("--arch", type=_arch, default="sm_90", help="the GPU's architecture (default: sm_90)")
    check = model_command(
        "check", "reports", "compare this GPU's results with the CPU's", "device", "precision", "no_tune"
    )
    for report in (summary, plan, check):
        report.add_argument("--batch-size", type=count, default=1, metavar="N", help="(default: 1)")
    for report in (summary, plan):
        report.add_argument("--json", action="store_true", help="JSON in place of the table")

    bench = model_command("bench", "bench", "time each batch size on this machine", *running)
    bench.add_argument(
        "--batch-size", type=counts, default=[1, 8, 32], metavar="N,N,...", help="(default: 1,8,32)"
    )
    bench.add_argument("--seconds", type=count, default=2, metavar="N", help="for each size (default: 2)")

    trace = model_command("trace", "reports", "time each step of one image's run", *running)
    trace.add_argument("image", metavar="IMAGE")
    formats = trace.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="JSON in place of the table")
    formats.add_argument("--chrome", action="store_true", help="a timeline that Perfetto opens")
    return top


def _add_options(command: argparse.ArgumentParser, *names: str, defaults: bool = True) -> None:
    """Adds flags from `Settings`, so that each means the same in every command."""
    for option in (option for option in OPTIONS if option.name in names):
        parse, metavar, help = (option.metadata[key] for key in ("parse", "metavar", "help"))
        default = option.default if defaults else argparse.SUPPRESS
        if parse is switch:
            command.add_argument(flag(option.name), action="store_true", default=default, help=help)
        else:
            help += f" (default: {option.default})" if option.default else ""
            action = "extend" if parse is origins else "store"
            command.add_argument(
                flag(option.name), action=action, type=parse, default=default, metavar=metavar, help=help
            )
