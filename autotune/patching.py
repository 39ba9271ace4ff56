"""Replaces attributes of other libraries, for the life of a process or until `undo`."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

_replaced: list[tuple[Any, str, Any]] = []


def replace(owner: Any, name: str, value: Any) -> None:
    """Raises AttributeError if the library no longer has this name."""
    current = getattr(owner, name)
    # A class's own entry may be a descriptor, which getattr would have unwrapped.
    _replaced.append((owner, name, vars(owner).get(name, current)))
    setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function by the decorated one, which gets the original first."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        replace(owner, name, wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))

    return install


def disable(owner: Any, *names: str) -> None:
    for name in names:
        replace(owner, name, lambda *_, **__: None)


class _AfterImport:
    def __init__(self, name: str, attach: Callable[[Any], None]) -> None:
        self.name, self.attach = name, attach

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            around(spec.loader, "exec_module")(lambda execute, module: execute(module) or self.attach(module))
        return spec


def after_import(name: str, attach: Callable[[Any], None]) -> None:
    """Patch a module once the user's code has imported it. Importing it in advance could take seconds."""
    if name in sys.modules:
        attach(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, attach))


def undo() -> None:
    while _replaced:
        setattr(*_replaced.pop())
