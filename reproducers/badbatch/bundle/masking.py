"""Finds the secrets that a bundle holds, and makes the copy without them that results are of."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from badbatch.bundle.bundle import Bundle
from badbatch.bundle.record import Record
from badbatch.bundle.secret_values import masked_objects, secrets_in_objects
from badbatch.bundle.user_code.inline_values import inline_values, with_inline_values
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.contract.errors import BadInput
from badbatch.secrets.literals import masked_source, secrets_in_source
from badbatch.secrets.patterns import masked


def secrets_of(bundle: Bundle) -> set[str]:
    """Returns those among its objects and in its script, and those that its writer knew of."""
    script = bundle.script.text if bundle.script else ""
    objects = [bundle.step.without_batch(), bundle.unused, inline_values(script)]
    recorded = bundle.record.secrets if bundle.record else ()
    in_batch = secrets_in_objects(bundle.step.batch, in_batch=True)
    return {*recorded, *secrets_in_objects(objects), *in_batch, *secrets_in_source(script)}


def masked_bundle(
    bundle: Bundle, batch: Mapping[str, Any], known: Collection[str]
) -> tuple[Bundle, dict[str, Any]]:
    """Returns the bundle and a cut of its batch, without their secrets. Tensors are shared."""
    step, script, record = bundle.step, bundle.script, bundle.record
    inline = inline_values(script.text) if script else {}
    try:
        parts = [step.without_batch(), dict(bundle.unused), inline]
        stored, unused, new_inline = masked_objects(parts, known)
        new_batch = masked_objects(dict(batch), known, in_batch=True)
    except Exception as error:  # copying runs the user's `__setstate__`
        message = f"The bundle holds a secret, and cannot be copied without it: {error!r}."
        remedy = "Take the secret out of the model before saving, or read it from the environment."
        raise BadInput("needs_secret", masked(message, known), remedy) from error
    if script:
        changed = {name: x for name, x in new_inline.items() if x is not inline[name]}
        (script,) = masked_sources(
            [SourceFile(script.file, with_inline_values(script.text, changed))], known
        )
    if record:
        record = replace(masked_record(record, known), script=record.script and script, secrets=())
    # A factory's model is not saved, so it needs no copy.
    model = step.model if isinstance(stored["model"], str) else stored["model"]
    step = replace(step, stored={**stored, **step.batch}, model=model)
    return replace(bundle, step=step, unused=unused, script=script, record=record), new_batch


def masked_record(record: Record, known: Collection[str]) -> Record:
    """Returns the record with its code and notes masked, and with what that hid in `secrets`."""
    code = [x for x in (*record.sources, record.script) if x and x.is_code]
    known = set(known).union(*(secrets_in_source(each.text) for each in code))
    return replace(
        record,
        sources=masked_sources(record.sources, known),
        script=record.script and masked_sources([record.script], known)[0],
        notes=tuple(masked(note, known) for note in record.notes),
        secrets=tuple(sorted(known)),
    )


def masked_sources(sources: Iterable[SourceFile], known: Collection[str]) -> tuple[SourceFile, ...]:
    return tuple(
        SourceFile(each.file, (masked_source if each.is_code else masked)(each.text, known))
        for each in sources
    )
