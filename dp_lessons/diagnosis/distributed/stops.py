"""Why a job ended early: collectives that cannot be paired, or an exception and its cause."""

import re
from collections.abc import Iterator
from dataclasses import replace

from dp_lessons.diagnosis.findings import finding
from dp_lessons.gpus import RankError
from dp_lessons.gpus.collectives.faults import CollectiveFault
from dp_lessons.gpus.known_errors import COMMON_ERRORS
from dp_lessons.gpus.torch_versions import OFF_DEVICE_PATTERN
from dp_lessons.render.wording import clip
from dp_lessons.tracing.distributed.entry import RecordedRun
from dp_lessons.tracing.distributed.log import Event, firsts
from .located import Located, found, names, ranks, where

_UNFINISHED = "Expected to have finished reduction"
# Parts of torch's messages, and what each means in a job of several ranks.
ADVICE = {
    "DDP expects same model|params not equal|same param": "Build the same model on every rank, "
    "with sizes that do not come from a rank's own share of the data.",
    r"(?s)key\(s\) in state_dict.*module\.": "The wrapper puts `module.` before each name. Save "
    "and load through `model.module`.",
    "'DistributedDataParallel' object has no attribute": "Look for it on `model.module`.",
    "modified by an inplace operation": "If two forwards come before one backward, DDP's second "
    "overwrites the buffers that the first saved. Join the inputs, or pass "
    "`forward_sync_buffers=False` (in older torch, `broadcast_buffers=False`).",
    "mixed torch.Tensor and DTensor": "Outside its own forward, a sharded module's weights are "
    "DTensors. Call the module itself, or use `full_tensor()`.",
    **{error.pattern: error.advice for error in COMMON_ERRORS},
    "out of memory": "Look at `dp_lessons.watch_memory()` in a rank to see what fills the GPU.",
}


def advice_for(message: str) -> str:
    return next((text for part, text in ADVICE.items() if re.search(part, message)), "")


def check(run: RecordedRun) -> Iterator[Located]:
    errors: dict[str, list[Event]] = {}
    for event in firsts(run.logs, "error"):
        errors.setdefault(f"{event['at']} {event['type']}", []).append(event)
    for events in errors.values():
        yield _crash(run, events)
    if fault := run.fault():
        if fault.cause != "gpu" and (unused := firsts(run.logs, "unused")):
            yield _unused(unused, "The other ranks wait for it too.")
        kind = "wrong-gpu" if fault.cause in ("gpu", "communicator") else "collective-mismatch"
        made = finding(kind, "", fault.evidence(), fault.odd_site(), fix=_fix(fault))
        yield Located(replace(made, title=fault.headline))
    elif isinstance(run.error, RankError) and not errors and not firsts(run.logs, "stopped"):
        lines = str(run.error).splitlines()
        yield Located(finding("rank-crashed", "", " ".join(dict.fromkeys([lines[0], lines[-1]]))))


def _fix(fault: CollectiveFault) -> str:
    purposes = " ".join(call.purpose for call in fault.calls)
    if fault.cause in ("shape", "dtype") and not purposes.strip():
        return (
            "If this is one call, agree on its shape and dtype first, and pad to them; or use "
            "`all_gather_object`. If not, make each call on every rank."
        )
    if "DDP's forward is broadcasting" in purposes:
        return "Evaluate through `model.module`, or on every rank. Give all ranks as many batches."
    if "backward" in purposes or "DDP's forward" in purposes:
        return (
            "Make each collective on every rank, and let the ranks decide together when to skip a "
            "batch or stop. For uneven inputs, use `with model.join():`."
        )
    if all(call.kind in ("send", "recv") for call in fault.calls):
        return "Let one side receive first, or start both with `batch_isend_irecv`."
    return ""


def _unused(events: list[Event], consequence: str) -> Located:
    event = events[0]
    evidence = (
        f"On {ranks(each['rank'] for each in events)}, backward{where(event['backward'])} gave no "
        f"gradient to {names(event['names'])}, so DDP never finished averaging. {consequence}"
    )
    return found("unused-under-ddp", event["names"][0], evidence, event)


def _crash(run: RecordedRun, events: list[Event]) -> Located:
    event = events[0]
    message = clip(" ".join(event["message"].split()), 400)
    raised = f"{ranks(each['rank'] for each in events).capitalize()} raised {event['type']}"
    if _UNFINISHED in message and (unused := firsts(run.logs, "unused")):
        return _unused(unused, f"{raised}{where(event['at'])}: {message.partition('. ')[0]}.")
    evidence, fix = f"{raised}: {message}", advice_for(event["message"])
    if re.search(OFF_DEVICE_PATTERN, message):
        evidence += ". The tensor is not on the GPU to which its process group is bound."
        return found("wrong-gpu", "", evidence, event)
    if "ready only once" in message:
        twice = firsts(run.logs, "twice")
        evidence = f"{raised}: {message.partition('. ')[0]}."
        evidence += (
            f" {names(twice[0]['names'])} got two gradients for one forward." if twice else ""
        )
        fix = (
            "Pass `use_reentrant=False` to `checkpoint`, and call `backward` once for each forward."
        )
    elif _UNFINISHED in message:
        fix = "Let every output of forward reach the loss, and run other forwards under `no_grad`."
    return found("rank-crashed", event["type"], evidence, event, fix=fix)
