"""Defines `Array`, for any NumPy array. It is apart, since some of its users import no torch."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
