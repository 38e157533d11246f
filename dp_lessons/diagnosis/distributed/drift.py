"""What should be replicated stays equal. If it does not: the first step and weight, and why."""

import math
from collections.abc import Iterator
from typing import Any

from dp_lessons.render.wording import listing
from dp_lessons.tracing.distributed.log import Event, RankLog, firsts
from dp_lessons.tracing.distributed.replicas import (
    GRADIENTS_APART,
    WEIGHTS_APART,
    ComparedStep,
    Copies,
    compared_steps,
    optimizers,
    uses_join,
)
from dp_lessons.tracing.distributed.sketches import gap
from .located import Located, by_rank, found, names, ranks, unchecked, where

_UNWATCHED = "so DDP does not watch it."
_WRAP_AGAIN = "Wrap the model in a new DistributedDataParallel after this line."


def check(logs: list[RankLog]) -> Iterator[Located]:
    joins, is_cut_short = uses_join(logs), bool(firsts(logs, "error", "fault", "stopped"))
    for optimizer in optimizers(logs):
        yield from _check_optimizer(logs, optimizer, joins, is_cut_short)


def _check_optimizer(
    logs: list[RankLog], optimizer: str, joins: bool, is_cut_short: bool
) -> Iterator[Located]:
    first: Located | None = None
    parted: list[str] = []
    last: ComparedStep | None = None
    for step in compared_steps(logs, optimizer):
        event = step.events[0]
        if last is None and step.unsure:
            why = "The ranks swap activations, so each may hold its own part of "
            yield unchecked("weights", f"{why}{names(step.unsure)}. These were not compared.")
        if joins and not step.is_aligned:
            why = f"Under `join` some ranks ran out of data, so step {event['number']}"
            yield unchecked("weights", f"{why} and later ones were not compared.")
            break
        if event.get("stale") and event.get("left_out"):
            break  # the optimizer is disconnected, which has its own finding
        if step.absent:
            if first is None and last and _belong_together(last) and not is_cut_short:
                first = _skipped(step)
            break
        if first is None:
            first = _first_difference(logs, step)
            parted = [copies.name for copies in step.copies if copies.has_parted]
        elif parted and _are_averaged_again(step, parted):
            why = (
                "The ranks' weights drift apart, and the script then averages them, as local SGD "
                "does."
            )
            yield unchecked("weights", f"{why} They were not compared further.")
            return
        last = step
    if first:
        yield first


def _belong_together(step: ComparedStep) -> bool:
    entries = step.events[0]["weights"].values()
    return bool(step.copies) or any(entry["part"].startswith("shard") for entry in entries)


def _are_averaged_again(step: ComparedStep, parted: list[str]) -> bool:
    copies = [copies for copies in step.copies if copies.name in parted]
    size = sum(math.prod(each.entries[0]["shape"]) for each in copies)
    reduced = sum(step.events[0].get(when, 0) for when in ("reduced", "reduced_after_backward"))
    return reduced >= size and any(
        all(each.gap(when) <= WEIGHTS_APART for each in copies) for when in ("before", "after")
    )


def _skipped(step: ComparedStep) -> Located:
    soonest = min(event["shared_calls"] for event in step.events)
    made = [event for event in step.events if event["shared_calls"] == soonest]
    late = [*step.absent, *(event["rank"] for event in step.events if event not in made)]
    return found(
        "stepped-differently",
        "",
        f"Step {made[0]['number']} was made by {ranks(event['rank'] for event in made)}, while "
        f"{ranks(late)} went on without it.",
        made[0],
        fix="Let the ranks decide together whether to step: all_reduce the flag first.",
    )


def _first_difference(logs: list[RankLog], step: ComparedStep) -> Located | None:
    parted = [copies for copies in step.copies if copies.has_parted]
    if not step.is_aligned and (parted or (_belong_together(step) and not step.copies)):
        return _skipped(step)
    event, number = step.events[0], step.events[0]["number"]
    if before := [copies for copies in step.copies if copies.gap("before") > WEIGHTS_APART]:
        return _different_before(step, before)
    if unequal := [copies for copies in parted if copies.gap("gradient") > GRADIENTS_APART]:
        return _not_averaged(logs, step, unequal)
    for name in event["settings"] if _belong_together(step) else ():
        values = {each["rank"]: each["settings"].get(name) for each in step.events}
        if not all(_is_close(value, event["settings"][name]) for value in values.values()):
            lines = [each["scheduled"] or each["loaded"] for each in step.events]
            return found(
                "stepped-differently",
                name,
                f"At step {number}, `{name}` is {by_rank(values)}.",
                event,
                next(filter(None, lines), None) or (event["made"] if number == 1 else None),
                fix="Step the scheduler on every rank, and give it a value that all ranks share: "
                "all_reduce a metric first.",
            )
    for copies in step.copies:
        states = [entry["state"] for entry in copies.entries]
        for key in {key: None for state in states for key in state}:
            if gap(state.get(key) for state in states) > GRADIENTS_APART and not gap(
                entry["gradient"] for entry in copies.entries
            ):
                return found(
                    "stepped-differently",
                    copies.name,
                    f"At step {number}, the optimizer's `{key}` for `{copies.name}` differs "
                    f"between {ranks(copies.ranks)}, though the gradients are equal.",
                    event,
                    next(filter(None, (each["loaded"] for each in step.events)), None),
                    fix="Load or reset the optimizer's state on every rank.",
                )
    if parted:
        evidence = f"{_parting(step, parted)}, though weights, gradients and settings were equal."
        return found("stepped-differently", parted[0].name, evidence, event)
    return None


def _is_close(one: Any, other: Any) -> bool:
    return one == other or (
        isinstance(one, float)
        and isinstance(other, float)
        and math.isclose(one, other, rel_tol=1e-6)
    )


def _parting(step: ComparedStep, parted: list[Copies]) -> str:
    verb = "differs" if len(parted) == 1 else "differ"
    listed = names(list(dict.fromkeys(copies.name for copies in parted)), 3)
    return (
        f"After step {step.events[0]['number']}, {listed} {verb} between {ranks(parted[0].ranks)}"
    )


def _history(copies: Copies, what: str) -> Any:
    return next(filter(None, (entry["history"].get(what) for entry in copies.entries)), None)


def _different_before(step: ComparedStep, apart: list[Copies]) -> Located:
    copies, event = apart[0], step.events[0]
    lines = {
        rank: e["history"].get("changed")
        for rank, e in zip(copies.ranks, copies.entries, strict=True)
    }
    evidence = (
        f"Before step {event['number']}, {names([each.name for each in apart], 3)} already "
        f"differed between {ranks(copies.ranks)}, by {copies.gap('before'):.2g} of their size."
    )
    odd = [
        rank
        for rank, line in lines.items()
        if line and list(lines.values()).count(line) < len(lines)
    ]
    is_wrapped = copies.entries[0]["part"] != "plain"
    if odd or (
        any(lines.values())
        and (is_wrapped or event["number"] > 1)
        and not _history(copies, "added")
    ):
        writers = odd or [rank for rank, line in lines.items() if line]
        evidence += f" This line changed them on {ranks(writers)}, outside the optimizer's step."
        return found("changed-outside-step", copies.name, evidence, event, lines[writers[0]])
    if event["number"] > 1 and all(entry["state"] for entry in copies.entries):
        return found("changed-outside-step", copies.name, evidence, event)
    if not is_wrapped:
        evidence += " No wrapper holds them, so nothing copied rank 0's values to the others."
    elif _history(copies, "added"):
        evidence += (
            f" They were made after the model was wrapped{where(_history(copies, 'wrapped'))}."
        )
    return found("different-start", copies.name, evidence, event, _history(copies, "made"))


def _not_averaged(logs: list[RankLog], step: ComparedStep, unequal: list[Copies]) -> Located:
    copies = unequal[0]
    event = next(event for event in step.events if event["rank"] == copies.ranks[0])
    why, line, fix = _why_not_averaged(logs, step.events, copies)
    evidence = f"{_parting(step, unequal)}: each stepped with a gradient of its own. {why}"
    return found("never-averaged", copies.name, evidence.strip(), event, line, fix=fix)


def _why_not_averaged(
    logs: list[RankLog], events: list[Event], copies: Copies
) -> tuple[str, Any, str]:
    """What the run showed, the line that did it, and the fix."""

    def noted(what: str) -> Any:
        return next(filter(None, (event.get(what) for event in events)), None)

    wrapped, changed = _history(copies, "wrapped"), _history(copies, "gradient changed")
    if copies.entries[0]["part"] == "plain":
        why = "No DistributedDataParallel or FSDP holds this weight."
        fix = "Put every trained weight inside a wrapped module, or all_reduce its gradient."
        if not noted("shares_out_data") and noted("reduced_after_backward"):
            why = (
                "The script reduces tensors after backward, but that leaves this gradient unequal."
            )
            return (
                why,
                changed or noted("backward"),
                "Write the reduced gradient back, for every weight.",
            )
        return why, _history(copies, "made") or noted("made"), fix
    if len(groups := sorted({entry["part"].removeprefix("ddp ") for entry in copies.entries})) > 1:
        why = f"DDP averages it only within each of the groups {listing(groups)}."
        fix = "Give DDP the group of all ranks that hold the same weights and get different data."
        return why, wrapped, fix
    if _history(copies, "frozen"):
        why = f"`{copies.name}` was frozen when the model was wrapped{where(wrapped)}, {_UNWATCHED}"
        return why, _history(copies, "thawed") or wrapped, _WRAP_AGAIN
    if _history(copies, "added"):
        why = f"`{copies.name}` was added after the model was wrapped{where(wrapped)}, {_UNWATCHED}"
        return why, _history(copies, "made"), _WRAP_AGAIN
    if moved := _history(copies, "moved"):
        why = "This line moved or cast the wrapped model, which drops DDP's hooks from its weights."
        return why, moved, "Move a copy of the model, or wrap it again after the move."
    if line := noted("no_sync"):
        why = "The last forward before the step ran under `no_sync`."
        return why, line, "Run the last forward and backward of each step outside `no_sync`."
    if unused := next(iter(firsts(logs, "unused")), None):
        why = f"DDP was still waiting for a gradient of {names(unused['names'])}."
        return why, unused["at"], "Remove or freeze those, or pass `find_unused_parameters=True`."
    if (line := noted("bypass")) and not noted("averaged_last"):
        why = "This forward bypasses the DDP wrapper, so backward averages nothing."
        return why, line, "Call the wrapper for every forward that a loss is computed from."
    if changed and (noted("averaged_last") or not noted("backward")):
        why = "This line sets or changes the gradient on each rank, outside DDP's averaging."
        return why, changed, "Let `backward` compute the whole gradient, or all_reduce yours."
    why = "" if noted("averaged_last") else "DDP averaged nothing in this backward."
    return why, noted("backward"), "Add the losses up, and call `backward` once for each forward."
