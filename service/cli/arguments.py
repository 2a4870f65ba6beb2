"""Every command and its flags."""

import argparse
import re
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from convserve.service import command as serve_command
from convserve.service.cli import terminal
from convserve.service.settings import OPTIONS, flag, switch


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.notice(f"error: {message} (see {self.prog} --help)")
        self.exit(2)


def parser() -> argparse.ArgumentParser:
    """Its result's `run` names the command's function."""
    top = _Parser(prog="convserve", description="Serve a convolutional network from fused CUDA kernels.")
    with suppress(metadata.PackageNotFoundError):  # a bare checkout runs too
        top.add_argument("--version", action="version", version=f"convserve {metadata.version('convserve')}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: str, help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        added.set_defaults(run=f"convserve.service.{run}:{name}")
        return added

    def model_command(name: str, module: str, help: str, *options: str) -> argparse.ArgumentParser:
        added = command(name, f"cli.{module}", help)
        added.add_argument("model", metavar="MODEL", help="a Hugging Face id (ID[@REVISION]), folder or file")
        _add_server_options(added, "input_size", *options)
        return added

    running = "device", "no_tune", "no_check"

    serve_command.add_arguments(command("serve", "command", "serve models over HTTP"))

    predict = model_command("predict", "predict", "classify images", *running, "max_batch_size")
    predict.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER", help="subfolders are searched too")
    predict.add_argument("--top-k", type=_count, default=5, metavar="K", help="classes shown (default: 5)")
    predict.add_argument("--json", action="store_true", help="a line of JSON for each image")
    predict.add_argument(
        "--embeddings",
        type=_npy_file,
        metavar="NAME.npy",
        help="also save the pooled features, a row for each image, and the rows' files in NAME.files.json",
    )

    summary = model_command("summary", "reports", "list a model's layers, shapes, parameters and MACs")
    plan = model_command("plan", "reports", "list the fused launches that a GPU would run; needs no GPU")
    plan.add_argument("--arch", type=_arch, default="sm_90", help="the GPU's architecture (default: sm_90)")
    check = model_command(
        "check", "reports", "compare this GPU's results with the CPU's", "device", "no_tune"
    )
    for report in (summary, plan, check):
        report.add_argument("--batch-size", type=_count, default=1, metavar="N", help="(default: 1)")
    for report in (summary, plan):
        report.add_argument("--json", action="store_true", help="JSON in place of the table")

    bench = model_command("bench", "bench", "time each batch size on this machine", *running)
    bench.add_argument(
        "--batch-size", type=_counts, default=[1, 8, 32], metavar="N,N,...", help="(default: 1,8,32)"
    )
    bench.add_argument("--seconds", type=_count, default=2, metavar="N", help="for each size (default: 2)")

    trace = model_command("trace", "reports", "time each step of one image's run", *running)
    trace.add_argument("image", metavar="IMAGE")
    formats = trace.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="JSON in place of the table")
    formats.add_argument("--chrome", action="store_true", help="a timeline that Perfetto opens")
    return top


def _add_server_options(command: argparse.ArgumentParser, *names: str) -> None:
    """A flag that `serve` has too means the same in every command."""
    for option in OPTIONS:
        if option.name not in names:
            continue
        parse, metavar, help = (option.metadata[key] for key in ("parse", "metavar", "help"))
        if parse is switch:
            command.add_argument(flag(option.name), action="store_true", help=help)
        else:
            help += "" if option.default is None else f" (default: {option.default})"
            command.add_argument(
                flag(option.name), type=_explained(parse), default=option.default, metavar=metavar, help=help
            )


def _explained(parse: Callable[[str], object]) -> Callable[[str], object]:
    def explained(text: str) -> object:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}") from None

    return explained


def _matching(pattern: str, text: str, expected: str) -> str:
    if not re.fullmatch(pattern, text, re.DOTALL):
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")
    return text


def _count(text: str) -> int:
    return int(_matching(r"[1-9][0-9]*", text.strip(), "a whole number of at least 1"))


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]


def _arch(text: str) -> str:
    return _matching(r"sm_[0-9]{2,3}", text, "an architecture such as sm_90")


def _npy_file(text: str) -> Path:
    # Insisting on the suffix keeps `--embeddings *.jpg` from overwriting a photo.
    return Path(_matching(r".+\.npy", text, "a file name that ends in .npy"))
