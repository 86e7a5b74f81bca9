"""Look up another library's private names, and refuse at set-up a release that lacks one."""

from collections.abc import Iterable
from importlib import metadata
from operator import attrgetter
from typing import Any

_LIBRARIES = ("torch", "lightning", "pytorch-lightning", "torchmetrics")


class PrivateNames:
    """The private names that one module uses. A missing name does not break the import, but makes `check` raise."""

    def __init__(self, missing: Iterable[str] = ()) -> None:
        self.missing = list(missing)

    def get(self, owner: Any, path: str) -> Any:
        """Return the attribute at a dotted path, or a placeholder class if there is none."""
        try:
            return attrgetter(path)(owner)
        except AttributeError:
            self.missing.append(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}")
            return type("Missing", (), {})

    def expect(self, owner: Any, *paths: str) -> None:
        """Declare attributes that the package uses on objects like `owner`."""
        for path in paths:
            self.get(owner, path)

    def check(self) -> None:
        if self.missing:
            raise unsupported_release(self.missing)


def unsupported_release(missing: Iterable[str]) -> RuntimeError:
    installed = [found for name in _LIBRARIES for found in metadata.distributions(name=name)]
    versions = ", ".join(dict.fromkeys(f"{found.name} {found.version}" for found in installed))
    return RuntimeError(
        f"lightning-yafsdp relies on {', '.join(dict.fromkeys(missing))}, which the installed libraries lack "
        f"({versions}). Upgrade lightning-yafsdp, or install the releases that it is developed on: torch 2.13 and "
        "Lightning 2.6."
    )
