"""A cache for Triton that renames no file across folders, which Landlock's first version refuses.

Triton loads it where `TRITON_CACHE_MANAGER` names it, so it reaches every child of a process.
"""

import os
import tempfile

from triton.runtime.cache import FileCacheManager


class FlatCache(FileCacheManager):  # type: ignore[misc]
    """Writes each file beside its final name, where Triton's own cache uses a subfolder."""

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        descriptor, draft = tempfile.mkstemp(prefix="tmp.", dir=self.cache_dir)
        with open(descriptor, "wb") as file:
            file.write(data if isinstance(data, bytes) else str(data).encode())
        path = os.path.join(self.cache_dir, filename)
        os.replace(draft, path)
        return path
