"""Names a sample as a user would look it up."""

from collections.abc import Mapping

MAX_KEY_LENGTH = 60


def sample_name(
    index: int | None,
    keys: Mapping[str, str | int],
    is_stream: bool = False,
    source: Mapping[str, str | int] | None = None,
) -> str:
    """Returns a text such as "dataset[201] (images/00201.jpg)", or "tokens.bin at offset 1234"."""
    shown = next((f"{k} {x}" if isinstance(x, int) else x for k, x in keys.items()), "")
    shown = f"{shown[:MAX_KEY_LENGTH]}..." if len(shown) > MAX_KEY_LENGTH else shown
    shown = shown or (source_name(source) if source else "")
    if index is None:
        return shown or "a sample"
    text = f"sample {index} of the stream" if is_stream else f"dataset[{index}]"
    return f"{text} ({shown})" if shown else text


def source_name(source: Mapping[str, str | int]) -> str:
    """Returns "tokens.bin at offset 1234", or an expression: "documents[83]['tokens'][16]"."""
    if "file" in source:
        return f"{source['file']} at offset {source.get('offset')}"
    steps = (f"[{source[key]!r}]" for key in ("row", "column", "offset") if key in source)
    return f"{source.get('table')}{''.join(steps)}"
