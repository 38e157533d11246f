"""Ranks get different samples and noise, epochs a new order, and evaluations each sample once."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any

from dp_lessons.render.wording import count
from dp_lessons.tracing.distributed.log import Event, RankLog, firsts
from .located import Located, found, ranks, unchecked, where

_FEWEST_SHUFFLED = 8  # fewer samples may come in the same order by chance


@dataclass
class LoaderPass:
    """One rank's pass over a DataLoader."""

    event: Event = field(default_factory=dict)
    combined: Event = field(default_factory=dict)
    indices: list[Any] = field(default_factory=list)
    places: list[Any] = field(default_factory=list)  # the same, in the data under any Subset
    rows: list[Any] = field(default_factory=list)  # a digest of each sample, where it is known


def _passes(log: RankLog, use: str) -> Iterator[LoaderPass]:
    growing: dict[int, LoaderPass] = defaultdict(LoaderPass)
    for event in log.events("batch", "pass", "combined"):
        each = growing[event["number"]]
        if event["event"] == "batch":
            indices, rows = event["indices"] or [None] * len(event["rows"]), event["rows"]
            each.indices += indices
            each.places += event["places"] or indices
            each.rows += rows if len(rows) == len(indices) else [None] * len(indices)
        elif event["event"] == "pass":
            each.event = event
        elif growing.pop(event["number"]).event.get("use") == use:
            each.combined = event
            yield each


def _together(logs: list[RankLog], use: str) -> Iterator[list[LoaderPass]]:
    """The ranks' passes at the same line, the first with the first and so on."""
    lines = {str(e["at"]): None for log in logs for e in log.events("pass") if e["use"] == use}

    def at(log: RankLog, line: str) -> Iterator[LoaderPass]:
        return (each for each in _passes(log, use) if str(each.event["at"]) == line)

    for line in lines:
        for row in zip_longest(*(at(log, line) for log in logs)):
            yield [each for each in row if each]


def check(logs: list[RankLog]) -> Iterator[Located]:
    results = [*([*_same_order(logs)] or _replayed(logs[0])), *_evaluations(logs)]
    steps = firsts(logs, "step")
    if len(steps) == len(logs) > 1 and _is_data_parallel(steps[0]):
        results += [*_overlap(logs)] or [*_same_inputs(logs)] or [*_same_noise(logs)]
    if event := next(
        (e for e in logs[0].events("pass") if e["workers"] and e["use"] == "training"), None
    ):
        why = "Random numbers that a DataLoader's workers draw were not compared."
        results.append(unchecked("noise", why, event["loader"]))
    yield from {(r.finding.kind, r.finding.site): r for r in reversed(results)}.values()


def _is_data_parallel(step: Event) -> bool:
    is_plain = all(entry["part"] == "plain" for entry in step["weights"].values())
    by_hand = is_plain and step.get("reduced_after_backward", 0) > 1 and not step.get("exchanges")
    return step["shares_out_data"] or by_hand


def _overlap(logs: list[RankLog]) -> Iterator[Located]:
    for passes in _together(logs, "training"):
        if len(passes) < 2:
            continue
        # With tensor parallelism, neighbouring ranks share their samples on purpose.
        one, other = passes[0], passes[-1]
        first, last = (
            {
                at if index is None else index: row
                for at, (index, row) in enumerate(zip(each.places, each.rows, strict=True))
            }
            for each in (one, other)
        )
        shared = first.keys() & last.keys()
        same = sum(first[key] is not None and first[key] == last[key] for key in shared)
        is_drawn_with_repeats = len(first) < len(one.indices)
        padding = len(passes) * max(1, len(one.indices) // max(one.event["batches"], 1))
        is_alike = one.places == other.places
        if same < 0.9 * len(shared) or len(set(first.values())) < 2:
            continue  # each rank has a data set of its own, or one synthetic sample
        if (is_alike and one.event["batches"] > 1) or (
            same >= padding and not (is_alike or is_drawn_with_repeats)
        ):
            order = "in the same order" if is_alike else "in another order"
            evidence = (
                f"In one pass over this loader, {ranks([one.event['rank'], other.event['rank']])} "
                f"both trained on {same} of their {len(first)} samples, {order}."
            )
            fix = "Give DistributedSampler the same `seed` on every rank, and each its own `rank`."
            line = one.event["sampler"]
            yield found(
                "same-samples",
                "",
                evidence,
                one.event,
                line or one.event["loader"],
                fix=fix if line else "",
            )
            return


def _same_inputs(logs: list[RankLog]) -> Iterator[Located]:
    """For data that comes from no DataLoader. One batch that is used again and again is fine."""
    first, steps, varies = None, 0, False
    for row in zip(*(log.events("step") for log in logs), strict=False):
        if not row[0].get("rows"):
            continue
        if len({(event.get("inputs"), event.get("later_inputs")) for event in row}) > 1:
            return
        first, steps = first or row[0], steps + 1
        varies |= row[0]["optimizer"] == first["optimizer"] and row[0]["inputs"] != first["inputs"]
    if first and varies:
        evidence = f"In each of {steps} steps, every rank gave the model the same batch."
        seeded = next((draw["seeded"] for draw in row[0]["draws"] if draw["seeded"]), None)
        evidence += f" All draw it from the same seed{where(seeded)}." if seeded else ""
        fix = "Give each rank its own part of the data, or add the rank to the seed that draws it."
        yield found("same-samples", "", evidence, first, first["forward"], fix=fix)


def _same_noise(logs: list[RankLog]) -> Iterator[Located]:
    """A draw for each of a rank's samples, at one line, that is new each step and alike on all."""
    seen: dict[str, tuple[Event, int]] = {}
    differs: set[str] = set()  # each key is a line that draws, and the line that seeded it
    alike: dict[str, tuple[Event, dict[str, Any]]] = {}
    for row in zip(*(log.events("step") for log in logs), strict=False):
        drawn = [
            {f"{draw['at']} {draw['seeded']}": draw for draw in event["draws"]} for event in row
        ]
        for line, draw in drawn[0].items():
            if any(other.get(line, {}).get("digest") != draw["digest"] for other in drawn):
                differs.add(line)
            elif draw["rows"] is None or draw["rows"] == row[0].get("rows", 0) > 1:
                event, digest = seen.setdefault(line, (row[0], draw["digest"]))
                if digest != draw["digest"]:
                    alike.setdefault(line, (event, draw))
    for event, draw in (alike[line] for line in alike if line not in differs):
        evidence = (
            f"From step {event['number']}, all ranks draw the same random numbers"
            f"{where(draw['at'])} for their different samples, because they have the same seed."
        )
        yield found("same-noise", "", evidence, event, draw["seeded"] or draw["at"])


def _same_order(logs: list[RankLog]) -> Iterator[Located]:
    last: dict[str, list[Any]] = {}
    for passes in _together(logs, "training"):
        event, order = passes[0].event, [at for each in passes for at in each.indices]
        if not (event["shuffled"] is True and event["is_whole"]) or None in order:
            continue
        key = f"{event['at']} {event['loader']} {event['dataset']}"
        if len(set(order)) >= _FEWEST_SHUFFLED and last.get(key) == order:
            evidence = (
                f"This loop shuffles its {event['size']} samples, but two epochs running gave each "
                "rank the same ones in the same order."
            )
            fix = "" if event["sampler"] else "Seed the shuffle once, or from the epoch's number."
            yield found("same-order", "", evidence, event, fix=fix)
            return
        last = {key: order}


def _replayed(log: RankLog) -> Iterator[Located]:
    """One shuffled pass, whose batches the steps then get again, as from `itertools.cycle`."""
    passes = (event for event in log.events("pass") if event["use"] == "training")
    only = next(passes, None)
    if next(passes, None) or not only or not (only["shuffled"] is True and only["is_whole"]):
        return
    steps = (e for e in log.events("step") if e["n"] > only["began"] and "inputs" in e)
    length, seen = only["batches"], [*islice(steps, 2 * only["batches"])]
    inputs = [event["inputs"] for event in seen]
    if len(set(inputs)) == length > 1 and inputs[:length] == inputs[length:]:
        evidence = (
            f"This loader shuffles, but was read only once. The next {length} steps got the same "
            "batches again, in the same order."
        )
        fix = "Start a new pass over the loader for each epoch. `itertools.cycle` keeps the first."
        yield found("same-order", "", evidence, seen[length], only["at"], fix=fix)


def _evaluations(logs: list[RankLog]) -> Iterator[Located]:
    is_cut_short = bool(firsts(logs, "error", "fault", "stopped"))
    for passes in _together(logs, "evaluation"):
        event, size = passes[0].event, passes[0].event["size"]
        times = Counter(index for each in passes for index in each.indices)
        if not size or None in times or not all(each.event["is_whole"] for each in passes):
            continue
        if any(set(each.indices) == set(times) for each in passes) and not (
            event["sampler"] and len(times) < size
        ):
            continue  # the data is not shared out
        is_combined = any(
            each.combined["tallies"] or each.combined["is_gathered"] for each in passes
        )
        line = event["sampler"] or event["loader"]
        if (
            event["sampler"]
            and len(times) < size
            and not (is_cut_short and len(passes) < len(logs))
        ):
            who = (
                ""
                if len(passes) == len(logs)
                else f" Only {ranks(p.event['rank'] for p in passes)} ran it."
            )
            evidence = f"This evaluation saw {len(times)} of its {size} samples.{who}"
            yield found("miscounted-evaluation", "", evidence, event, line)
        elif not is_combined and not is_cut_short and not _all_write_after(logs, passes):
            evidence = (
                f"Each rank evaluated its own share of the {size} samples, and no collective "
                "combined the results. A rank's score is of its share alone."
            )
            fix = "Add up sums and counts with `all_reduce`, on every rank, and then divide."
            yield found("miscounted-evaluation", "", evidence, event, fix=fix)
        elif times.total() > len(times) and is_combined and _share_samples(passes):
            yield from _repeats(passes, len(times), times.total(), line)


def _share_samples(passes: list[LoaderPass]) -> bool:
    """Whether equal indices are equal samples, rather than places in each rank's own data."""
    pairs = {pair for each in passes for pair in zip(each.indices, each.rows, strict=True)}
    return bool(passes[0].event["sampler"]) or len(pairs) == len(dict(pairs))


def _all_write_after(logs: list[RankLog], passes: list[LoaderPass]) -> bool:
    return all(
        any(
            e["use"] != "read" and e["n"] > each.event["began"]
            for e in logs[each.event["rank"]].events("file")
        )
        for each in passes
    )


def _repeats(passes: list[LoaderPass], size: int, scored: int, line: Any) -> Iterator[Located]:
    totals: Counter[tuple[str, int]] = Counter()
    for each in passes:
        for key, values in each.combined["tallies"].items():
            totals.update({(key, at): value for at, value in enumerate(values)})
    lengths = {length for each in passes for length in each.combined["lengths"]}
    counts = {*totals.values(), *lengths}
    if sum(each.event["rows"] for each in passes) == size or (
        size in counts and scored not in totals.values()
    ):
        return
    padded = f"The sampler repeats {count(scored - size, 'sample')} so that all ranks get as many"
    if scored in counts or not any(each.combined["is_gathered"] for each in passes):
        evidence = f"{padded}: {scored} rows are scored and added up for a data set of {size}."
        yield found("miscounted-evaluation", "", evidence, passes[0].event, line)
    else:
        why = f"{padded}. Whether they are dropped after the gather was not seen."
        yield unchecked("evaluation", why, line)
