"""Removes the user's data from a bundle, wherever a trial shows that the step does not need it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from badbatch.batch.tree import parse
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.data_places import DataPlaces, Edit, Place, Proposal
from badbatch.bundle.frame_redaction import blank_in_place
from badbatch.bundle.object_graph import ObjectGraph, Slot
from badbatch.bundle.step.placement import reachable_tensors
from badbatch.bundle.step.step import Step
from badbatch.bundle.user_code.inline_values import (
    inline_values,
    read_by_definitions,
    with_inline_values,
)
from badbatch.bundle.versions import version_notes
from badbatch.integrations.pandas import is_frame
from badbatch.search.search import Stopped
from badbatch.search.subsets import Accepting

logger = logging.getLogger(__name__)

MAX_TRIALS = 300  # what has not been tried by then stays, and is listed as kept

_GLOBAL = "the script's global "
_KEYS_WITH_DATA = ("model", "model_kwargs", "loss_fn", "step")

StillFails = Callable[[dict[str, Any]], bool]


@dataclass(frozen=True)
class Redacted:
    bundle: Bundle  # its step still has the whole batch
    kept: tuple[str, ...]  # everything that may hold data and stayed, in words for the report
    confirmed: bool = True  # False if it was stopped: all that was untried went, and it may pass


@dataclass(frozen=True)
class RedactedBatch:
    batch: dict[str, Any]
    kept: tuple[str, ...]
    confirmed: bool = True


def redacted(bundle: Bundle, still_fails: StillFails) -> Redacted:
    """Returns a copy of the bundle with only the data that its failure needs, batch aside.

    `still_fails` runs a bundle's dict, which has no batch, and may raise `Stopped`. Running a dict
    writes its `globals` into `__main__`, so later trials must use the result, not the original.
    """
    step, text = bundle.step, bundle.script.text if bundle.script else ""
    stored = step.without_batch()
    stored.pop("on_gpu", None)  # it refers to tensors that may go, and is made again below
    if not isinstance(stored["model"], str):
        stored.pop("state_dict", None)  # it has been loaded into the model
    root = {"stored": stored, "globals": dict(stored.pop("globals", None) or {})}
    root["inline"] = inline = inline_values(text)
    graph = ObjectGraph(root)
    places = DataPlaces(graph, _weights(step, graph), is_batch=False)
    proposals, read_early = list(_stored_proposals(places, root)), read_by_definitions(text)
    tried = set()  # the others may be modified by later statements, and must not be set again
    for name, value in inline.items():
        place = Place(inline, Slot("entry", name), value, name, _GLOBAL)
        if found := list(_inline_proposals(places, place, read_early)):
            proposals += found
            tried.add(name)
    first = places.edits(proposals)

    def build(edits: Sequence[Edit]) -> dict[str, Any]:
        new, originals = places.applied(edits)
        # A trial cannot run a new script, so the script's values reach it through `globals`. All
        # of them are set each time, since those of the last trial are still in `__main__`.
        values = {name: x for name, x in new["inline"].items() if name in tried} | new["globals"]
        result = new["stored"] | ({"globals": values} if values else {})
        return {**new, "stored": result | _on_gpu(step, result, originals)}

    result, confirmed = _most_redacted(places, first, build, lambda x: still_fails(x["stored"]))
    changed = {name: x for name, x in result["inline"].items() if x is not inline[name]}
    script = bundle.script and replace(bundle.script, text=with_inline_values(text, changed))
    record = bundle.record and replace(
        bundle.record, notes=(), script=bundle.record.script and script
    )
    notes = tuple(version_notes(record.versions)) if record else ()  # any other may quote data
    new = Bundle(_step_with(step, result["stored"]), {}, notes, script, record, bundle.redirected)
    return Redacted(new, (*_always_kept(bundle), *dict.fromkeys(places.kept)), confirmed)


def redacted_batch(batch: Mapping[str, Any], still_fails_with: StillFails) -> RedactedBatch:
    """Returns a copy of the batch with text and numbers blanked, and other objects set to None.

    `batch` holds `inputs` and perhaps `targets`. Its tensors, arrays and lists of numbers keep
    their values, which the caller zeroes, and lose only their attributes and unused storage. Its
    DataFrames are changed in place, so it must be a cut copy.
    """
    root = dict(batch)
    frames = [node for node in parse(root).walk() if is_frame(node.value)]
    in_frames = [x for node in frames for x in blank_in_place(node, lambda: still_fails_with(root))]
    graph = ObjectGraph(root)
    places = DataPlaces(graph, graph.with_holders(map(id, _numeric_leaves(graph))), is_batch=True)
    for node in frames:
        places.leave_closed(node.value)
    proposals: list[Proposal] = []
    for key, value in root.items():
        place = Place(root, Slot("entry", key), value, key)
        # The container itself stays, since a bundle whose `inputs` are None cannot be loaded.
        proposals += places.inside(place) if graph.parts(value) else places.at(place)
    first = places.edits(proposals)
    shapes = _tensor_shapes(root)

    def build(edits: Sequence[Edit]) -> dict[str, Any]:
        new: dict[str, Any] = places.applied(edits)[0]
        # The step may not read a PyG batch's count of graphs, but shrinking it again does.
        if _tensor_shapes(new) != shapes:
            raise ValueError("the batch no longer splits into the same tensors")
        return new

    result, confirmed = _most_redacted(places, first, build, still_fails_with)
    kept = ("the batch's keys, shapes and text lengths", *in_frames, *dict.fromkeys(places.kept))
    return RedactedBatch(result, kept, confirmed)


def _most_redacted(
    places: DataPlaces,
    first: list[Edit],
    build: Callable[[Sequence[Edit]], dict[str, Any]],
    still_fails: StillFails,
) -> tuple[dict[str, Any], bool]:
    """Returns what `build` makes of the edits that keep the failure, and whether that was run."""

    def built(edits: Sequence[Edit]) -> dict[str, Any] | None:
        try:
            return build(edits)
        except Exception as error:  # such as a `__setstate__` that needs what was removed
            logger.debug("The objects cannot be rebuilt after these edits: %r", error)
            return None

    def holds(edits: list[Edit]) -> bool:
        return (candidate := built(edits)) is not None and still_fails(candidate)

    def smaller(edit: Edit) -> list[Edit]:
        logger.debug("Cannot %s %s", edit.action, edit.places[0].label)
        return places.instead_of(edit)

    search = Accepting.among(first)
    try:
        search.run(holds, smaller, MAX_TRIALS)
    except Stopped:
        # A leak cannot be taken back, so whatever has not been shown to be needed goes.
        if closed := built([*search.accepted, *search.left]):
            return closed, False
    places.kept += (f"{edit.places[0].label} (not tried)" for edit in search.left)
    return build(search.accepted), True


def _stored_proposals(places: DataPlaces, root: Mapping[str, Any]) -> Iterator[Proposal]:
    """Yields the edits for the bundle's own keys."""
    for key in _KEYS_WITH_DATA:
        if not isinstance(value := root["stored"].get(key), str):  # a factory's name is code
            yield from places.inside(Place(root["stored"], Slot("entry", key), value, key))
    if state := root["stored"].get("state_dict"):
        weights = Place(root["stored"], Slot("entry", "state_dict"), state, "state_dict")
        yield from places.in_registry(weights, "model", holds_buffers=True)
    # A global becomes None and is not deleted: a trial's `__main__` would still have its value.
    for name, value in root["globals"].items():
        yield from places.at(Place(root["globals"], Slot("entry", name), value, name, _GLOBAL))


def _inline_proposals(places: DataPlaces, place: Place, read_early: set[str]) -> Iterator[Proposal]:
    """Yields the edits for a value in the script, except for what its definitions read.

    A trial runs the definitions that the original script made, so it cannot tell whether they
    need `config.width`. That part stays, and the other parts of `config` are tried.
    """
    reads = {each for each in read_early if _is_within(each, place.path)}
    parts = list(places.parts_of(place)) if reads else []
    if not reads:
        yield from places.at(place)
    elif place.path in reads or not all(any(_is_within(r, p.path) for p in parts) for r in reads):
        places.keep(place)
    else:
        for part in parts:
            if part.slot.kind == "entry" and not any(_is_within(r, part.path) for r in reads):
                yield "delete", part
            elif part.slot.kind in ("attribute", "item", "entry"):
                yield from _inline_proposals(places, part, reads)
            elif part.slot.kind != "code":
                places.keep(place)


def _is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))


def _weights(step: Step, graph: ObjectGraph) -> set[int]:
    """Returns the ids of all modules' parameters, and of those in a factory's `state_dict`."""
    modules = (each for each in graph.objects.values() if isinstance(each, torch.nn.Module))
    weights = {id(each) for module in modules for each in module.parameters(recurse=False)}
    if state := graph.root["stored"].get("state_dict"):
        names = dict(step.model.named_parameters(remove_duplicate=False))
        weights |= {id(each) for name, each in state.items() if name in names}
    return weights


def _numeric_leaves(batch: ObjectGraph) -> Iterator[Any]:
    """Yields the values that the search cuts and zeroes."""
    for node in parse(batch.root).walk():
        items = (item for item in node.children.values() if item.is_array or item.adapter)
        if node.is_list and any(id(item.value) not in batch.objects for item in items):
            # As in a `PackedSequence`, the items are made from these.
            yield from reachable_tensors(node.value)
        elif (node.is_array or isinstance(node.value, list)) and node.numbers() is not None:
            yield node.value


def _tensor_shapes(batch: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {leaf.path: leaf.shape for leaf in parse(batch).leaves() if torch.is_tensor(leaf.value)}


def _on_gpu(step: Step, stored: Mapping[str, Any], originals: Mapping[int, int]) -> dict[str, Any]:
    """Returns the key `on_gpu` for the tensors that are left, if the step has one."""
    if step.placement.model is None:
        return {}
    listed = set(map(id, step.placement.model))
    tensors = [x for x in reachable_tensors(stored) if originals.get(id(x), id(x)) in listed]
    return {"on_gpu": {"model": tensors}}


def _step_with(step: Step, stored: Mapping[str, Any]) -> Step:
    """Returns the step with a new dict. A factory's model is not saved, so it is not rebuilt."""
    model = step.model if isinstance(stored["model"], str) else stored["model"]
    on_gpu = tuple(stored["on_gpu"]["model"]) if "on_gpu" in stored else None
    placement = replace(step.placement, model=on_gpu)
    return replace(step, stored={**stored, **step.batch}, model=model, placement=placement)


def _always_kept(bundle: Bundle) -> Iterator[str]:
    yield "the parameters of the model and of any other module that it needs"
    yield "the layers' names, and the numeric settings of those from libraries"
    sources = (bundle.script, *(bundle.record.sources if bundle.record else ()))
    files = ", ".join(each.file for each in sources if each) or "your model"
    yield f"the source code of {files}, with any constants in it"
