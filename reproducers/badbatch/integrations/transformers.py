"""Hugging Face Transformers: its `Trainer`, its configs and its tokenizers."""

from typing import Any

from badbatch.integrations.offers import Recipe, StepCounter

TRAINERS = [
    StepCounter("transformers", "Trainer", "global_step", lambda x: x.state.global_step, first=0)
]

# What a config holds that builds no layer.
NO_SETTINGS = {"architectures", "dtype", "id2label", "label2id", "task_specific_params"}
NO_SETTINGS |= {"transformers_version", "name_or_path", "problem_type", "training"}


def _config(config: Any) -> Recipe | None:
    """Returns the fewest arguments that build this config."""
    if not hasattr(type(config), "to_diff_dict"):
        return None
    usual = type(config)().to_dict()
    changed = {
        name: value
        for name, value in config.to_dict().items()
        if name in usual and value != usual[name] and not name.startswith("_")
    }
    labels = {"num_labels": config.num_labels} if "id2label" in changed else {}
    settings = {name: x for name, x in changed.items() if name not in NO_SETTINGS}
    return Recipe(type(config), (), settings | labels)


RECIPES = [_config]


def is_tokenizer(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "decode") and hasattr(kind, "convert_ids_to_tokens")


def token_texts(tokenizer: Any, ids: list[int]) -> dict[str, str]:
    """Returns the text that each id adds, of those that the tokenizer knows."""
    # A token's leading space shows only after another token.
    anchor = tokenizer.encode("a", add_special_tokens=False)[:1]
    start, size = len(tokenizer.decode(anchor)), len(tokenizer)
    known = (each for each in ids if 0 <= each < size)
    return {str(each): tokenizer.decode([*anchor, each])[start:] for each in known}


def forget_encodings(batch: Any) -> None:
    """Takes out of a cut `BatchEncoding` what describes the whole batch, and holds its text."""
    if getattr(batch, "_encodings", None):
        batch._encodings = None
