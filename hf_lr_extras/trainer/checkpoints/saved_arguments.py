"""Reading ``training_args.bin`` as plain values, without torch and without running the pickle's code."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

from hf_lr_extras.settings import InputError

FILE = "training_args.bin"


class _InertObject:
    """Stands in for every class and function that a pickle names, and keeps the object's attributes as ``state``."""

    def __new__(cls, *args: Any, **_: Any) -> Any:
        # An enum is pickled as its class called with its value, or as getattr of its class and its name.
        return args[-1].lower() if args and isinstance(args[-1], str) else super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.state: Any = {}

    def __call__(self, *_: Any) -> "_InertObject":  # Under hf-lr-extras run, a methodcaller rebuilds the arguments.
        return _InertObject()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _InertObject

    def persistent_load(self, saved: Any) -> None:
        return None


def read_saved_arguments(folder: Path) -> dict[str, Any]:
    """The attributes of the arguments that are saved in a folder; none if it has no such file."""
    if not (file := folder / FILE).exists():
        return {}
    try:
        with zipfile.ZipFile(file) as archive:
            [pickled] = [name for name in archive.namelist() if name.endswith("data.pkl")]
            fields = _InertUnpickler(archive.open(pickled)).load().state
        return dict(json.loads(json.dumps(fields, default=lambda each: getattr(each, "state", None), skipkeys=True)))
    except (ValueError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile, AttributeError, TypeError) as error:
        raise InputError(f"{file} is damaged, or holds no training arguments ({error})") from None
