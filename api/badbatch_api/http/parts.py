"""Lists the parts of the form of `POST /v1/jobs`, and describes them for OpenAPI."""

from typing import Any

from badbatch.contract.options import OPTIONS, describe

FILES = {
    "bundle": "The model and its failing batch, saved with `torch.save` or pickle.",
    "code": "A `.py` file or a zip with classes that the bundle names, or a file that they open.",
    "model": "A saved model, a zipped `save_pretrained` folder, or `package.module:factory`.",
    "state": "Weights to load into the model: a file, or a zip of shards or of a PEFT adapter.",
    "log": "The error log of the failed run, as a file or as text.",
}
TEXTS = {
    name: f"{describe(name)[:1].upper()}{describe(name)[1:]}. Give {option.expected}."
    for name, option in OPTIONS.items()
} | {
    "from_job": "A job of yours. The new one has its parts, with those sent added or replaced.",
    "without": "Leaves out an option of `from_job`, by its name among that job's `options`.",
    "role": "Gives a file of `from_job` a role, as `ID:ROLE`, or leaves it out, as `ID:none`.",
}
EXAMPLES = {
    "bundle": "@bundle.pt",
    "code": "@model.py",
    "model": "models.text:build",
    "state": "@weights.safetensors",
    "log": "@train.log",
    "from_job": "06636e1e935e9a0e35533cdf",
    "role": "0:bundle",
    "without": "axis",
} | {name: option.example for name, option in OPTIONS.items()}
REPEATABLE = (
    "code",
    "role",
    "without",
    *(name for name, option in OPTIONS.items() if option.repeats),
)


def openapi_body() -> dict[str, Any]:
    """Describes the form for OpenAPI. FastAPI cannot infer it, as the route reads its own body."""
    properties: dict[str, Any] = {}
    for name, description in (FILES | TEXTS).items():
        schema: dict[str, Any] = {"type": "string"} | (
            {"format": "binary"} if name in FILES else {}
        )
        example: object = EXAMPLES[name]
        if name in REPEATABLE:
            schema, example = {"type": "array", "items": schema}, [example]
        properties[name] = schema | {"description": description, "examples": [example]}
    form = {"schema": {"type": "object", "properties": properties}}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form}}}
