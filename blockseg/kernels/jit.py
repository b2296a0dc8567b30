"""How kernels are compiled. A signature makes that happen on import, where it is done once and cached."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(*signatures: str) -> Callable[[Callable[..., Any]], Any]:
    return numba.njit(list(signatures), cache=True, nogil=True, error_model="numpy")


# numba notices changes only in the file of a cached kernel, so a helper stays in the file that calls it.
helper: Any = numba.njit(nogil=True, error_model="numpy", _nrt=False)  # type: ignore[call-overload]
