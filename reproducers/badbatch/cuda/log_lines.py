"""Picks the lines of a log that may hold a finding, whatever its size, encoding and colours."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

from badbatch.cuda.log_forms import from_ipython, from_json

CHUNK = 1 << 20
MAX_LINE = 8192  # a templated kernel's signature takes about a thousand characters

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_THREAD = re.compile(r"block: \[[\d, ]+\], thread: \[[\d, ]+\]")
_WORDS = (
    *("Error", "CUDA", "HIP error", "cuDNN error", "runtime error", "THCudaCheck", "_STATUS_"),
    *("ssertion", "=========", "nan", "NaN", "inf", "Memory access fault", "PyTorch version"),
    *('File "', "Traceback", "NCCL WARN", "atchdog", "EmbeddingBoundsCheck"),
    "index out of bounds: ",
)

# A terminal may have wrapped an assert.
_WRAPPED = re.compile(r"[Aa]ssertion\s+`[^`]{0,600}?[`']\s+failed")


def lines_of_interest(stream: BinaryIO) -> Iterator[str]:
    """Yields the lines that may hold a finding. Threads that fail alike make one line."""
    previous, after_frame = None, False
    for block in _blocks(stream):
        if not any(word in block for word in _WORDS):
            continue
        plain = _THREAD.sub("", _COLOUR.sub("", from_json(block)))
        lines = _WRAPPED.sub(lambda found: " ".join(found[0].split()), plain).splitlines()
        for line in from_ipython(lines) if "Traceback" in plain else lines:
            if line != previous and (after_frame or any(map(line.__contains__, _WORDS))):
                previous, after_frame = line, 'File "' in line
                yield line[-MAX_LINE:]


def _blocks(stream: BinaryIO) -> Iterator[str]:
    """Yields the text in blocks of whole lines. A carriage return ends a line too."""
    chunk, rest = stream.read(CHUNK), ""
    decoder = codecs.getincrementaldecoder(_encoding(chunk))(errors="replace")
    while chunk:
        text = rest + decoder.decode(chunk)
        chunk = stream.read(CHUNK)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1 if chunk else len(text)
        yield text[:end]
        rest = text[end:][-MAX_LINE:]


def _encoding(head: bytes) -> str:
    """Guesses the encoding. PowerShell writes UTF-16, and a tail of that has no byte order mark."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
