"""Examine one call on several numbers of GPUs, and keep each finding once."""

from collections.abc import Iterator
from dataclasses import replace

from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.phrases import quote
from dp_lessons.introspect.source_lines import Site, definition, error_site
from dp_lessons.tracing.data_parallel.faults import misplaced
from .causes.placement import placement_findings
from .causes.replication import batch_statistics
from .causes.untouched import unaccounted
from .experiments.repairs import Repairs, chunk_sizes
from .experiments.runs import Subject
from .experiments.series import Experiments
from .investigation import Investigation

# What a batch that is too short for the GPUs does to a module that is otherwise sound.
_OF_SHORT_BATCHES = ("short-batch", "shard-too-small", "shard-dependent")
_WITHOUT_A_LINE = (
    "unused-parameter",
    "batch-statistics",
    "wrapped-twice",
    "module-not-on-first-device",
)


class GpuCounts:
    """`asked` are the counts that the user chose; the others are tried as a precaution."""

    def __init__(self, subject: Subject, counts: tuple[int, ...], asked: tuple[int, ...]) -> None:
        self.subject, self._counts, self._asked = subject, counts, asked
        self.tried: list[int] = []
        self.faulty_on: int | None = None  # the first number of GPUs that showed a fault
        self.experiments = Experiments(subject)
        self._found: dict[object, Finding] = {}

    def findings(self) -> list[Finding]:
        try:
            for found in self._on_one_device():
                self._keep(found)
            if not self.experiments.reference(Repairs()).error:
                self._on_several()
                for found in unaccounted(self.experiments, self.tried[0], [*self._found.values()]):
                    self._keep(found)
                    self.faulty_on = self.faulty_on or self.tried[0]
        except Exception as error:  # what was found so far still holds, and the rest is not "ok"
            evidence = f"The diagnosis could not be finished: {quote(error)}."
            self._keep(finding("unexplained", "", evidence, error_site(error)))
        return list(self._found.values())

    @property
    def _has_faults(self) -> bool:
        return any(found.severity != "note" for found in self._found.values())

    def _keep(self, found: Finding) -> None:
        if not found.site and found.kind not in _WITHOUT_A_LINE and (site := self._site_for(found)):
            found = replace(found, file=site.file, line=site.line, code=site.code)
        key = found.kind, found.path or found.site
        known = self._found.get(key)
        if known is None or (known.severity == "note" and found.severity != "note"):
            self._found[key] = found

    def _site_for(self, found: Finding) -> Site | None:
        """The line that computes or returns an output; for anything else, forward's first."""
        if found.path.startswith("output") and not (logged := self.experiments.logged).error:
            step = logged.probes[0].writer.get(id(logged.outputs.get(found.path)))
            if site := (step and step.site) or logged.return_site:
                return site
        return definition(self.subject.module.forward)

    def _on_several(self) -> None:
        repairs, settled = Repairs(), True
        for gpus in self._counts:
            is_extra = bool(self.tried) and gpus not in self._asked
            if is_extra and not settled:
                continue  # the same fault would only show itself in other ways
            sizes = chunk_sizes(self.subject.batch or 0, gpus)
            is_short = is_extra and (len(sizes) < gpus or min(sizes) < 2)
            investigation = Investigation(self.experiments, gpus, repairs, thorough=not self.tried)
            self.tried.append(gpus)
            for found in investigation.findings():
                is_mild = is_short and found.kind in _OF_SHORT_BATCHES
                self._keep(replace(found, severity="note") if is_mild else found)
            repairs = investigation.repairs
            if self._has_faults:
                settled = not investigation.run.distance
                self.faulty_on = self.faulty_on or gpus
            del investigation  # frees its replicas before the next ones are made

    def _on_one_device(self) -> Iterator[Finding]:
        """What can be said before DataParallel has run."""
        reference = self.experiments.reference(Repairs())
        strays = list(placement_findings(self.subject.module, reference))
        yield from strays
        if error := reference.error or (None if strays else reference.backward_error):
            step = "forward" if reference.error else "backward"
            evidence = f"On one GPU, without DataParallel, {step} raises {quote(error)}."
            yield finding("fails-on-one-device", "", evidence, error_site(error))
        if normalised := reference.probes[0].normalised:
            yield batch_statistics(list(normalised), next(iter(normalised.values())))
        wrapper = self.subject.wrapper
        if self.subject.users_wrapper and wrapper.device_ids and (place := misplaced(wrapper)):
            first = f"`device_ids[0]` is cuda:{wrapper.device_ids[0]}"
            evidence = f"`{place.path}` is on {place.value.device}, but {first}."
            yield finding("module-not-on-first-device", place.path, evidence)
