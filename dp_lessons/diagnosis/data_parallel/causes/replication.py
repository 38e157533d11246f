"""Findings that one repair proves: the run is sound with it, and fails or changes without."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.introspect.source_lines import Site, definition, error_site
from dp_lessons.render.wording import count, listing
from dp_lessons.tracing.data_parallel.faults import missing_attribute, unlisted
from ..experiments.repairs import ALL
from ..experiments.runs import ParallelRun
from ..experiments.series import Experiments
from .outputs import symptom

MOST_PROOFS = 24  # each takes a run


def confirmed(experiments: Experiments, run: ParallelRun) -> Iterator[Finding]:
    repairs = run.repairer.repairs
    proven = False
    for (kind, at), path in list(run.repairer.used.items())[:MOST_PROOFS]:
        broken = experiments.parallel(run.gpus, replace(repairs, off=(kind, at)))
        if broken.behaves_like(run):
            continue
        proven, errors = True, broken.call.errors
        site = error_site(errors[min(errors)]) if errors else None
        if isinstance(at, Site):
            site = at
        effect = symptom(experiments.reference(repairs), broken)
        for where, cause, defined in _causes(experiments, kind, path, broken):
            yield finding(kind, where, f"{cause} {effect}", defined or site)
    if len(run.repairer.used) > 1 and not proven:  # one repair may hide the need for another
        broken = experiments.parallel(run.gpus, replace(repairs, off=ALL))
        if not broken.behaves_like(run):
            yield finding("unexplained", "", symptom(experiments.reference(repairs), broken))


def _causes(
    experiments: Experiments, kind: str, path: str, broken: ParallelRun
) -> Iterator[tuple[str, str, Site | None]]:
    """The path to report, what is wrong with it, and its line if the crash does not give that."""
    call = broken.call
    if kind == "overridden-parameters":
        site = definition(getattr(type(experiments.subject.module), path))
        if place := unlisted(call):
            frozen = " (frozen)" if getattr(place.value, "requires_grad", True) is False else ""
            cause = f"The module's own `{path}()` leaves out `{place.path}`{frozen}"
            yield place.path, f"{cause}, and replicate looks every member up in that list.", site
        else:
            yield f"{path}()", f"The module's own `{path}()` is not what replicate expects.", site
    elif kind == "parameter-attribute":
        asked = {missing_attribute(call, index) for index in call.errors}
        holders = [
            place.path
            for place in call.before.places
            if place.parent and place.parent.registered and place.path.endswith(f".{path}")
            if isinstance(place.parent.value, torch.Tensor)
        ]
        for holder in sorted(holders, key=lambda holder: holder not in asked):
            owner = holder.rpartition(".")[0]
            yield holder, f"A replica's `{owner}` is a new plain tensor, without `.{path}`.", None
    elif kind == "empty-parameters":
        yield path, f"A replica holds its weights as plain tensors, so `{path}` lists none.", None
    elif kind == "wrapped-twice":
        inner = f"`{path}`" if path else "The wrapped module"
        yield path, f"{inner} is itself a DataParallel, and the call works without it.", None
    elif kind == "scalar-argument":
        yield path, f"`{path}` has no dim {call.dim} to be cut along.", None
    elif kind == "short-batch":
        filled = sum(rows > 0 for rows in broken.rows)
        keywords = listing(f"`{name}`" for name in experiments.subject.kwargs)
        cause = (
            f"A batch of {sum(broken.rows)} fills {count(filled, 'GPU')}, but with {keywords} "
            f"passed by keyword, {len(call.shards)} replicas start, some without `{path}`."
        )
        yield next(iter(experiments.subject.kwargs), path), cause, None
    else:
        yield path, f"`{path or 'The module'}` is lazy: it has no parameters yet.", None


def batch_statistics(paths: list[str], site: Site | None) -> Finding:
    """One note for all the layers that normalise over the batch."""
    first = f"`{paths[0]}`" if paths[0] else "The module"
    who = f"{first} and {count(len(paths) - 1, 'more layer')} use" if paths[1:] else f"{first} uses"
    evidence = f"{who} the mean and variance of the batch, and each replica has only its own shard."
    return finding("batch-statistics", paths[0], evidence, site)
