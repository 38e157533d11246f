"""A step changes the model that forward uses, with the whole gradient."""

import math
from collections.abc import Iterator

from dp_lessons.tracing.distributed.log import Event, RankLog
from dp_lessons.tracing.distributed.replicas import compared_steps, optimizers
from .located import Located, by_rank, found, names


def check(logs: list[RankLog]) -> Iterator[Located]:
    for optimizer in optimizers(logs):
        yield from _disconnected(logs, optimizer)
        yield from _clipped_apart(logs, optimizer)
    yield from _cut_gradients(logs)


def _disconnected(logs: list[RankLog], optimizer: str) -> Iterator[Located]:
    steps = (e for log in logs for e in log.events("step") if e["optimizer"] == optimizer)
    if event := next((e for e in steps if e.get("stale") and e.get("left_out")), None):
        evidence = (
            f"At step {event['number']}, {len(event['stale'])} of this optimizer's "
            f"{len(event['weights'])} parameters are in no model that ran, and got no gradient. "
            f"Forward uses {names(event['left_out'], 3)}, which no optimizer holds, so the step "
            "does not change them."
        )
        yield found("optimizer-disconnected", event["left_out"][0], evidence, event, event["made"])


def _differ(values: list[float]) -> bool:
    finite = all(map(math.isfinite, values))
    return finite and not math.isclose(min(values), max(values), rel_tol=1e-3)


def _clipped_apart(logs: list[RankLog], optimizer: str) -> Iterator[Located]:
    for step in compared_steps(logs, optimizer):
        event = step.events[0]
        if any(copies.has_parted for copies in step.copies) or not step.is_aligned:
            return  # then the norms differ as a consequence
        is_sharded = any(entry["part"].startswith("shard") for entry in event["weights"].values())
        part = (
            "its own shard of the gradient" if is_sharded else "its own gradient, before averaging"
        )
        measured = zip(*(each.get("clipped", ()) for each in step.events), strict=False)
        for clips in measured if is_sharded or step.copies else ():
            if _differ([norm for norm, _ in clips]):
                norms = {e["rank"]: norm for e, (norm, _) in zip(step.events, clips, strict=True)}
                said = f"the norm was {by_rank(norms)}: each rank measured {part}."
                yield _clip_finding(event, said, clips[0][1])
                return
        factors = {each["rank"]: each.get("scaled", (1.0, None)) for each in step.events}
        if is_sharded and _differ([factor for factor, _ in factors.values()]):
            said = by_rank({rank: factor for rank, (factor, _) in factors.items()})
            line = next(filter(None, (line for _, line in factors.values())), None)
            yield _clip_finding(event, f"the shards of one gradient were scaled by {said}.", line)
            return


def _clip_finding(event: Event, said: str, line: object) -> Located:
    return found("local-clipping", "", f"At step {event['number']}, {said}", event, line)


def _cut_gradients(logs: list[RankLog]) -> Iterator[Located]:
    cuts = sorted(
        (event for log in logs for event in log.events("cut")), key=lambda e: e["own_rows"]
    )
    for event in {tuple(event["at"]): event for event in cuts}.values():
        if event["own_rows"]:
            evidence = (
                "This gather is given a tensor that needs a gradient, and returns copies with no "
                "history. The loss is computed from those, so no gradient flows back through them."
            )
            yield found("gather-cuts-gradient", "", evidence, event)
        else:
            evidence = (
                "The rank puts its own rows back after this gather, and the others' rows carry "
                "no gradient. That is right only if every rank computes the loss of all rows, "
                "times the number of ranks."
            )
            yield found("gather-cuts-gradient", "", evidence, event, severity="note")
