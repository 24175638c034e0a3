"""Registries of custom attention modules and box losses. They hold names and callables, and need no torch.

A name comes from `register_attention` or `register_box_loss`, which affect one process, or from an entry point of an
installed package, which every process sees:

    [project.entry-points."sa_yolo.attention"]
    se = "my_package:SqueezeExcitation"

    [project.entry-points."sa_yolo.box_losses"]
    l1 = "my_package:l1_box_loss"
"""

import logging
import pickle
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sa_yolo.core.errors import UserError, format_suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")  # excludes "." and ":", so that no name is an import path

_logger = logging.getLogger(__name__)


@dataclass
class Registry:
    """The valid values of one `ModelSpec` field: built-in names, Python registrations, then entry points."""

    setting: str
    builtin_names: tuple[str, ...]
    entry_point_group: str
    callable_parameter: str  # the second parameter of `register_<setting>`, for messages
    registered: dict[str, Callable[..., Any]] = field(default_factory=dict)  # from Python, in this process only

    def register(self, name: str, implementation: Callable[..., Any]) -> None:
        """Add `implementation` as `name`, replacing an earlier custom one, as when a notebook cell runs again."""
        caller = f"register_{self.setting}"
        if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
            raise UserError(f"{caller}: name must be a letter followed by letters, digits, _ or -, got {name!r}.")
        if name in self.builtin_names:
            raise UserError(f"{caller}: {name!r} is a built-in name and cannot be replaced. Choose another name.")
        if not callable(implementation):
            raise UserError(f"{caller}: {self.callable_parameter} must be callable, got {implementation!r}.")
        if self.registered.get(name, implementation) is not implementation:
            _logger.warning("%s: %r replaces an earlier registration of that name.", caller, name)
        self.registered[name] = implementation

    def is_available(self, name: str) -> bool:
        """Return whether `name` is built in, registered or installed. This imports no entry point's module."""
        return name in self.builtin_names or name in self.registered or name in self._entry_points

    def require_name(self, name: str) -> None:
        """Raise a UserError that lists the choices if `name` is unavailable."""
        if not self.is_available(name):
            choices = dict.fromkeys([*self.builtin_names, *self.registered, *self._entry_points])
            raise UserError(
                f"model.{self.setting} cannot be {name!r}.{format_suggestion(str(name), choices)} "
                f"Choose from {', '.join(choices)}, or {self.describe_remedy(name)}."
            )

    def describe_remedy(self, name: str) -> str:
        """Return the clause of an error message that says how to make `name` available."""
        return (
            f"call sa_yolo.register_{self.setting}({name!r}, {self.callable_parameter}) first, "
            f"or install a package that has {name!r} in the entry point group {self.entry_point_group}"
        )

    def load_custom(self, name: str) -> Callable[..., Any]:
        """Return the callable of a name that is not built in, importing it if it is an entry point."""
        if name in self.registered:
            return self.registered[name]
        self.require_name(name)
        targets = self._entry_points[name]
        description = f"The entry point {name!r} in the group {self.entry_point_group}"
        if len(targets) > 1:
            raise UserError(f"{description} is ambiguous: {', '.join(sorted(targets))}. Uninstall all but one.")
        ((target, entry_point),) = targets.items()
        try:
            implementation = entry_point.load()
        except Exception as error:  # importing a third-party module can raise anything
            raise UserError(
                f"{description} cannot be loaded from {target} ({type(error).__name__}: {error}). "
                "Fix or reinstall its package."
            ) from error
        if not callable(implementation):
            raise UserError(f"{description} must name a callable, got {target}. Fix its package.")
        return implementation

    @cached_property
    def _entry_points(self) -> dict[str, dict[str, "EntryPoint"]]:
        """Installed entry points, by name and then by target. They are scanned on the first unknown name."""
        from importlib.metadata import entry_points

        by_name: dict[str, dict[str, EntryPoint]] = {}
        for entry_point in entry_points(group=self.entry_point_group):
            if entry_point.name in self.builtin_names:
                _logger.warning(
                    "The entry point %s is ignored: %r is a built-in name.", entry_point.value, entry_point.name
                )
            else:
                by_name.setdefault(entry_point.name, {})[entry_point.value] = entry_point
        return by_name


ATTENTION_REGISTRY = Registry(
    "attention", ("none", "simamws", "spatial", "eca", "coordinate", "non-local"), "sa_yolo.attention", "factory"
)
BOX_LOSS_REGISTRY = Registry(
    "box_loss", ("giou", "diou", "ciou", "eiou", "siou", "wiou", "uiou", "uciou"), "sa_yolo.box_losses", "function"
)
REGISTRIES = {registry.setting: registry for registry in (ATTENTION_REGISTRY, BOX_LOSS_REGISTRY)}


def register_attention(name: str, factory: Callable[[int], Any]) -> None:
    """Make `name` a valid value of the `attention` setting in this process.

    A checkpoint stores only `name`, so loading one requires the same registration. An export does not.

    Args:
        name: A letter followed by letters, digits, _ or -. It cannot be a built-in name.
        factory: `factory(channels)` returns a new `nn.Module`, once for each feature map in `placement`. The module
            maps (batch, channels, height, width) to the same shape, for any height and width. Its input may be in
            channels-last memory format, so use `reshape` rather than `view`.

    Example:
        >>> sa_yolo.register_attention("se", lambda channels: SqueezeExcitation(channels, 16))  # doctest: +SKIP
        >>> run = sa_yolo.fit("images/", arch="yolo11n", attention="se")  # doctest: +SKIP
    """
    ATTENTION_REGISTRY.register(name, factory)


def register_box_loss(name: str, function: Callable[..., Any]) -> None:
    """Make `name` a valid value of the `box_loss` setting in this process.

    A checkpoint stores only `name`, so loading one requires the same registration. An export does not.

    Args:
        name: A letter followed by letters, digits, _ or -. It cannot be a built-in name.
        function: `function(predicted, target)` takes the batch's matched pairs as two float32 (N, 4) tensors of xyxy
            pixels, with N >= 1 and no padding, and returns the (N,) unreduced losses. If it has a parameter named
            `progress`, or a third required parameter, that receives the completed fraction of training as a float
            from 0 to 1. Validation always passes 0.5.

    Example:
        >>> sa_yolo.register_box_loss("tv-diou", torchvision.ops.distance_box_iou_loss)  # doctest: +SKIP
        >>> run = sa_yolo.fit("images/", arch="yolo11n", box_loss="tv-diou")  # doctest: +SKIP
    """
    BOX_LOSS_REGISTRY.register(name, function)


def bind_registrations[Result](task: Callable[..., Result], specs: Iterable[Any]) -> Callable[..., Result]:
    """Return a picklable wrapper of `task` that first restores this process's registrations in a worker process.

    A callable is pickled by reference. One that cannot be, such as a lambda, still reaches a spawned worker if the
    main script registers it at module level, because the worker imports that script again.

    Args:
        task: A picklable callable.
        specs: `ModelSpec`s. If the worker lacks a name that one uses, the wrapper raises a UserError before `task`.
    """
    pickled = {}
    for setting, registry in REGISTRIES.items():
        for name, implementation in registry.registered.items():
            with suppress(Exception):  # a `__reduce__` method can raise anything
                pickled[setting, name] = pickle.dumps(implementation)
    required_names = {(setting, getattr(spec, setting)) for spec in specs for setting in REGISTRIES}
    return _TaskWithRegistrations(task, pickled, sorted(required_names))


@dataclass(frozen=True)
class _TaskWithRegistrations[Result]:
    task: Callable[..., Result]
    pickled: dict[tuple[str, str], bytes]  # by setting and name
    required_names: list[tuple[str, str]]

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        for (setting, name), content in self.pickled.items():
            with suppress(Exception):  # such as a class of a notebook's `__main__`, which no other process has
                REGISTRIES[setting].registered[name] = pickle.loads(content)
        for setting, name in self.required_names:
            registry = REGISTRIES[setting]
            if not registry.is_available(name):
                raise UserError(
                    f"model.{setting} {name!r} is registered with a {registry.callable_parameter} that a worker "
                    "process cannot import, such as a lambda or a definition in a notebook. Define it at the top "
                    f"level of an importable module, or add it to the entry point group {registry.entry_point_group}."
                )
        return self.task(*args, **kwargs)
