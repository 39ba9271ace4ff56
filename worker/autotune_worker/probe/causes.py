"""Says why a model of transformers failed, in terms of its config where the library's own message does not."""

import inspect
import linecache
import re
import traceback

from autotune.facts import Architecture
from autotune_worker.probe.architecture import brief
from autotune_worker.training.models import make_config

_FIELD = re.compile(r'config(?:\.|, ")(\w+)')


def cause(error: Exception, architecture: Architecture) -> str:
    """Return the error's message, with the module that raised it and the empty fields that this module reads."""
    places = [
        (type(frame.f_locals["self"]), linecache.getline(frame.f_code.co_filename, number))
        for frame, number in traceback.walk_tb(error.__traceback__)
        if type(frame.f_locals.get("self")).__module__ == frame.f_globals.get("__name__")
        and frame.f_globals["__name__"].startswith("transformers.models.")
    ]
    # An empty field gives one of these two errors, whose message does not name it.
    if not (places and isinstance(error, TypeError | KeyError) and "model_type" in architecture.config):
        return brief(error)
    (module, line), config = places[-1], make_config(architecture.config).get_text_config()
    read = dict.fromkeys(config.attribute_map.get(each, each) for each in _FIELD.findall(inspect.getsource(module)))
    empty = [name for name in read if getattr(config, name, 0) in (None, {})]
    said = f"{module.__name__} raises {type(error).__name__}: {brief(error)}"
    if names := ", ".join([name for name in empty if name in line] or empty):
        return f"{said}. It reads {names}, which model.config leaves empty; copy that from the model's config.json"
    return said
