"""Names the types of NumPy arrays. They are apart, since some of their users import no torch."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Integers = np.ndarray[Any, np.dtype[np.int64]]
