"""Reading a ``training_args.bin`` without torch, and without running any code that its pickle names."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

from hf_lr_extras.settings import InputError

FILE = "training_args.bin"


class _Inert:
    """Stands in for every class and function that a pickle names."""

    def __new__(cls, *args: Any, **_: Any) -> Any:
        # An enum is pickled as its class called with its value, or as getattr of its class and its name.
        return args[-1].lower() if args and isinstance(args[-1], str) else super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.state: Any = {}

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, saved: Any) -> None:
        return None


def read_saved_arguments(folder: Path) -> dict[str, Any]:
    """Every attribute of the saved arguments as plain values; empty if the folder has none."""
    if not (folder / FILE).exists():
        return {}
    try:
        with zipfile.ZipFile(folder / FILE) as archive:
            pickled = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            fields = _InertUnpickler(archive.open(pickled)).load().state
    except (OSError, pickle.UnpicklingError, zipfile.BadZipFile, AttributeError, TypeError, StopIteration) as error:
        raise InputError(f"cannot read {folder / FILE}: {error}") from None
    return json.loads(json.dumps(fields, default=lambda inert: getattr(inert, "state", None), skipkeys=True))
