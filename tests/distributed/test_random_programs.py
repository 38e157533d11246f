"""Random programs of collectives, with random delays: sound as made, and with one call spoilt."""

import random
import time
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist

from dp_lessons import launch
from dp_lessons.gpus import CollectiveError
from tests.conformance.helpers import join
from tests.seeds import each_seed

ROOTED = ("broadcast", "reduce")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
KINDS = (*ROOTED, "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "barrier", "send")


@dataclass(frozen=True)
class Call:
    kind: str
    members: tuple[int, ...]
    root: int
    size: int  # no two calls of a program have the same, so a dropped one cannot go unnoticed
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    is_async: bool = False


def program(rng, ranks):
    everyone = tuple(range(ranks))
    groups = [everyone, everyone, tuple(sorted(rng.sample(everyone, 2)))]
    calls = []
    for size in range(1, 9):
        kind = rng.choice(KINDS)
        members = tuple(rng.sample(everyone, 2)) if kind == "send" else rng.choice(groups)
        calls.append(Call(kind, members, rng.choice(members), size, is_async=rng.random() < 0.3))
    return calls, list(dict.fromkeys(groups))


def start(call, group, rank):
    x, count = torch.ones(call.size, dtype=call.dtype, device="cuda"), len(call.members)
    many = [x.clone() for _ in range(count)]
    if call.kind == "send":
        sender, receiver = call.members
        return dist.isend(x, receiver) if rank == sender else dist.irecv(x, sender)
    args = {"barrier": (), "all_gather": (many, x), "reduce_scatter": (x, many)}
    args["all_to_all"] = [each.clone() for each in many], many
    options = {"op": getattr(dist.ReduceOp, call.op)} if call.kind in REDUCING else {}
    given = (x, call.root) if call.kind in ROOTED else args.get(call.kind, (x,))
    return getattr(dist, call.kind)(*given, group=group, async_op=True, **options)


def run(programs, members, seed):
    rank = join()
    rng, pending = random.Random(f"{seed} {rank}"), []
    groups = {each: dist.new_group(list(each)) for each in members}
    try:
        for call in programs[rank]:
            if rank in call.members:
                time.sleep(
                    rng.choice([0, 0, 0, 0.01, 0.08])
                )  # the last outlasts the checker's patience
                pending.append(start(call, groups.get(call.members), rank))
                if not call.is_async:
                    pending.pop().wait()
        for work in pending:
            work.wait()
    except CollectiveError as error:
        return error.fault
    return None


def spoil(rng, calls):
    """The program with one call dropped or altered, that call, and what ranks then disagree on."""
    at = rng.randrange(len(calls))
    call = calls[at]
    changes = {"dropped": None}
    if call.kind != "barrier":
        changes |= {"shape": replace(call, size=99), "dtype": replace(call, dtype=torch.half)}
    if call.kind != "send":
        changes["kind"] = replace(call, kind="all_gather" if call.kind == "barrier" else "barrier")
    if call.kind in REDUCING:
        changes["reduction"] = replace(call, op="MAX")
    if call.kind in ROOTED:
        changes["root"] = replace(call, root=next(m for m in call.members if m != call.root))
    cause = rng.choice(list(changes))
    return [*calls[:at], *filter(None, [changes[cause]]), *calls[at + 1 :]], call, cause


@each_seed(30)
@pytest.mark.slow
def test_an_alarm_if_and_only_if_a_call_is_spoilt(seed):
    rng = random.Random(seed)
    ranks = rng.randint(2, 4)
    calls, groups = program(rng, ranks)
    assert launch(run, ranks, [calls] * ranks, groups, seed) == [None] * ranks

    spoilt, call, cause = spoil(rng, calls)
    culprit = rng.choice(call.members)
    programs = [spoilt if rank == culprit else calls for rank in range(ranks)]
    faults = [fault for fault in launch(run, ranks, programs, groups, seed) if fault]
    named = [{c.rank for c in f.calls} | {rank for rank, _ in f.left} for f in faults]
    assert any(culprit in ranks for ranks in named)
    if cause != "dropped":
        assert cause in [fault.cause for fault in faults]
