"""Names a sample as a user would look it up."""

from collections.abc import Mapping

MAX_KEY_LENGTH = 60


def sample_name(index: int, keys: Mapping[str, str | int], is_stream: bool) -> str:
    """Returns a text such as "dataset[201] (images/00201.jpg)"."""
    text = f"sample {index} of the stream" if is_stream else f"dataset[{index}]"
    for name, value in list(keys.items())[:1]:
        shown = f"{name} {value}" if isinstance(value, int) else value
        text += f" ({shown[:MAX_KEY_LENGTH]}...)" if len(shown) > MAX_KEY_LENGTH else f" ({shown})"
    return text
