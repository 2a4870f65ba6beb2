"""The slow steps of loading and unloading a model. They block, so an engine calls them on a thread."""

import ctypes
import gc
import logging
import platform
from time import monotonic

from convserve.engine.devices import Options
from convserve.engine.errors import DeviceError, ModelError
from convserve.models.formats.readers import read_checkpoint
from convserve.models.formats.settings.sizes import join_sizes, warn_if_resized
from convserve.models.runner import Runner
from convserve.service.settings import Settings

log = logging.getLogger(__name__)


def load_model(name: str, source: str, settings: Settings, device: str, tune: bool, convert: bool) -> Runner:
    """Returns a model that is warm for every batch size."""
    log.info("loading %s from %s", name, source)
    began = monotonic()
    own = settings.of(name)
    checkpoint = read_checkpoint(source, own.input_size, convert)
    others = [read_checkpoint(source, size, convert) for size in own.other_input_sizes]
    if own.input_size == settings.input_size:
        warn_if_resized(name, checkpoint)
    options = Options(
        device,
        own.max_batch_size,
        tune,
        not own.no_check,
        buckets="all",
        jpeg=own.jpeg,
        precision=own.precision,
    )
    try:
        checkpoint = join_sizes(checkpoint, others) if others else checkpoint
        model = Runner(name, checkpoint, options)
    except (ModelError, DeviceError) as error:
        raise type(error)(f"cannot load {source}: {error}") from None
    log.info("loaded %s on %s in %.1f s", name, model.device, monotonic() - began)
    return model


def release_memory() -> None:
    """Returns freed memory to the system. Otherwise the process would grow by a model every few reloads."""
    gc.collect()  # it goes by counts of objects, to which a model's weights add little
    if platform.libc_ver()[0] == "glibc":  # which keeps whatever is freed in the middle of its heaps
        ctypes.CDLL(None).malloc_trim(0)
