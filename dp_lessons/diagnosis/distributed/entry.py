"""`diagnose_ranks`: run the job once, and put each check to its logs."""

from collections.abc import Iterable
from typing import Any

from dp_lessons.diagnosis.findings import accepting, checked_ignore
from dp_lessons.diagnosis.report import Diagnosis
from dp_lessons.gpus import RankError, RankTimeout
from dp_lessons.render.wording import count
from dp_lessons.tracing.distributed.entry import TIMEOUT, RecordedRun, Target, recorded
from dp_lessons.tracing.distributed.log import firsts
from . import drift, places, samples, stops, updates
from .located import Located, unchecked


class NothingToDiagnose(RuntimeError):
    """The script or function never got as far as a job of several ranks."""


def diagnose_ranks(
    train: Target,
    world_size: int,
    *args: Any,
    steps: int | None = None,
    timeout: float = TIMEOUT,
    nodes: int = 1,
    ignore: str | Iterable[str] = (),
) -> Diagnosis:
    """Run `train(*args)` in `world_size` ranks, and look for the kinds of fault in `KINDS`.

    `train` is a function as for `launch`, or a script's path with its arguments in `args`. It
    really runs, so it writes its files. `steps` ends each rank after that many optimizer steps.
    `ignore` is as for `diagnose`. Raises `NothingToDiagnose` if no rank joins a process group, and
    `RankTimeout` if `timeout` seconds pass with no end and no fault.
    """
    accepted = checked_ignore(ignore)
    if world_size == 1:
        raise ValueError("A diagnosis compares ranks, so it needs at least 2.")
    with recorded(train, world_size, args, steps, timeout, nodes) as run:
        _require_a_job(run)
        silent = [
            result for part in (places, updates, drift, samples) for result in part.check(run.logs)
        ]
        results = list(stops.check(run))
        explained = {
            each.finding.site for each in results if each.finding.kind == "unused-under-ddp"
        }
        results += [each for each in silent if each.finding.site not in explained]
        faults = [result for result in results if result.finding.is_fault]
        if isinstance(run.error, RankTimeout) and not isinstance(run.error, RankError):
            if not faults:
                raise RankTimeout(
                    f"{run.name} did not end, and had shown no fault. Stop it after some optimizer "
                    f"steps with `--steps`, or allow more seconds with `--timeout`.\n{run.error}",
                    run.error.ranks,
                )
            results.append(unchecked("time", f"The run was stopped after {timeout:g} s."))
        results += _not_reached(run)
        first = min((each for each in faults if each.event), key=_when, default=None)
        trace = run.trace(first.event, first.finding.title) if first else run.trace()
    findings = accepting([result.finding for result in results], accepted)
    return Diagnosis(run.name, (world_size,), run.simulated, findings, trace, on_ranks=True)


def _when(result: Located) -> int:
    return result.event["n"] if result.event else 0


def _require_a_job(run: RecordedRun) -> None:
    errors = firsts(run.logs, "error")
    if firsts(run.logs, "joined") or any(stops.advice_for(event["message"]) for event in errors):
        return
    if errors and errors[0]["type"] == "SystemExit":
        why = (
            f"exited ({errors[0]['message']}) before it joined a process group. "
            "If it needs arguments, put them after its name."
        )
    elif run.error:
        why = f"did not get as far as joining a process group.\n{run.error}"
    else:
        why = "never joined a process group. It must call `torch.distributed.init_process_group`."
    raise NothingToDiagnose(f"{run.name} {why}")


def _not_reached(run: RecordedRun) -> list[Located]:
    if stopped := firsts(run.logs, "stopped"):
        made = count(stopped[0]["steps"], "step")
        return [unchecked("steps", f"The run was stopped after {made}, as asked.")]
    if run.error is None and not firsts(run.logs, "step"):
        return [unchecked("weights", "No optimizer made a step, so no weights were compared.")]
    return []
