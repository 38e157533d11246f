"""Explain the device clashes of a run: why was that tensor not where the replica is?"""

from collections.abc import Iterator

import torch
from torch import nn

from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.phrases import quote, shown
from dp_lessons.introspect.places import Place, reachable
from dp_lessons.introspect.snapshots import shared_changes
from dp_lessons.tracing.data_parallel.device_watch import Clash
from ..experiments.runs import ParallelRun, Run


def placement_findings(module: nn.Module, run: Run) -> Iterator[Finding]:
    for probe in run.probes.values():
        for clash in probe.clashes:
            if found := _explain(module, run, clash):
                yield found


def _explain(module: nn.Module, run: Run, clash: Clash) -> Finding | None:
    place, tensor = clash.place, clash.origin.tensor
    parallel = isinstance(run, ParallelRun)
    who = f"replica {clash.replica} on {clash.home}" if parallel else "even on one GPU, forward"
    raised = f"{who} raises {quote(clash.error)}"
    if clash.wants_cpu:
        return None if parallel else _wants_cpu(run, clash)
    if place is None:
        return _made_in_forward(
            reachable(module, run.stand_ins.args, run.stand_ins.kwargs), clash, raised
        )
    if place.registered:
        path = clash.link.path if clash.link else place.path
        way = f"`{path}` ({shown(clash.link.value)})" if clash.link else "forward"
        evidence = f"{way} reaches the original's `{place.path}` on {tensor.device}, so {raised}."
        return finding("bound-to-original", path, evidence, clash.site)
    stays = f"`{place.path}` stays on {tensor.device}, so {raised}."
    route = place.route()
    if route[0].kind == "argument":
        holder = place.opaque_holder
        evidence = f"Scatter does not look inside `{holder.path}` ({shown(holder.value)}): {stays}"
        return finding("unsplit-argument", holder.path, evidence, clash.site)
    for step in route:
        if not step.registered and isinstance(step.value, nn.Module | nn.Parameter):
            evidence = f"`{step.path}` ({type(step.value).__name__}) is not registered. {stays}"
            return finding("unregistered-layer", step.path, evidence, clash.site)
    if parallel and not tensor.is_cpu:
        on_route = {step.path for step in route}
        for path, changes in shared_changes(run.changes).items():
            if any(not change.in_place and change.place.path in on_route for change in changes):
                evidence = f"Another replica stored a tensor in `{path}`. {stays}"
                return finding("shared-write", path, evidence, clash.site)
    evidence = f"`{place.path}` is not a parameter or a buffer. It stays on {tensor.device}, so "
    return finding("unmoved-attribute", place.path, f"{evidence}{raised}.", clash.site)


def _wants_cpu(run: Run, clash: Clash) -> Finding | None:
    place = clash.place
    if place is None or place.route()[0].kind != "argument":
        evidence = f"On one GPU, forward raises {quote(clash.error)}."
        return finding("fails-on-one-device", place.path if place else "", evidence, clash.site)
    if place.opaque_holder is not place and id(place.value) in run.stand_ins.from_cpu:
        return None  # scatter leaves it on the CPU: it was the diagnosis that moved it
    evidence = (
        f"Scatter moves `{place.path}` to the GPUs, where forward raises {quote(clash.error)}. "
        "The operation works with it on the CPU."
    )
    return finding("argument-moved", place.path, evidence, clash.site)


def _made_in_forward(places: list[Place], clash: Clash, raised: str) -> Finding:
    origin, device = clash.origin, clash.origin.tensor.device
    site = origin.site or clash.site
    made = f"a tensor of shape {tuple(origin.tensor.shape)} on {device}"
    asked = [value for value in origin.arguments if isinstance(value, torch.device | str)]
    for place in places:
        if any(place.value is value for value in asked) and str(place.value)[:3] in ("cpu", "cud"):
            evidence = f"`{place.path}` is {place.value!s} on every replica, which puts {made}, so"
            return finding("fixed-device", place.path, f"{evidence} {raised}.", site)
    if device.type == "cpu":
        verb = "leaves" if origin.moved else "makes"
        return finding("cpu-tensor-in-forward", "", f"forward {verb} {made}, so {raised}.", site)
    return finding("fixed-device", "", f"forward puts {made} on every replica, so {raised}.", site)
