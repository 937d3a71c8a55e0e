"""How long torch's threads spin while they wait for each other, in the commands that run a protein model."""

import os
import sys

_SPINS = "1000"
_USERS_OWN = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")


def limit_spinning() -> None:
    """Call it before torch is imported, since GNU OpenMP reads its settings as it is loaded.

    By default a thread spins for milliseconds. If another program has taken a core, the thread that it waits for
    cannot run meanwhile. The number of threads stays as it is, and so do the bits of every sum.
    """
    if "torch" not in sys.modules and not any(name in os.environ for name in _USERS_OWN):
        os.environ["GOMP_SPINCOUNT"] = _SPINS
