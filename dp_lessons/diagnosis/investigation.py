"""The order of the experiments for one number of GPUs, and the conclusions drawn from them."""

from collections.abc import Iterator
from dataclasses import replace

from dp_lessons.diagnosis import arguments, crashes, races, replication, results
from dp_lessons.diagnosis.compare import close, gradient_gaps
from dp_lessons.diagnosis.divergence import Divergence, divergences
from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.lab import Lab
from dp_lessons.diagnosis.placement import placement_findings
from dp_lessons.diagnosis.repairs import Plan, Repairs
from dp_lessons.diagnosis.runs import ParallelRun, Run
from dp_lessons.diagnosis.state import StateComparison
from dp_lessons.diagnosis.wording import listing
from dp_lessons.tracing.sites import error_site


class Investigation:
    """Repairs the run on `gpus` devices until it matches one device, or nothing more helps.

    What does not depend on the number of GPUs is looked into only if `thorough`.
    """

    def __init__(self, lab: Lab, gpus: int, repairs: Repairs, thorough: bool) -> None:
        self.lab, self.gpus, self.repairs, self.thorough = lab, gpus, repairs, thorough
        self.subject = lab.subject
        self.run = self._try(repairs, backward=thorough)
        self._found: list[Finding] = []

    @property
    def reference(self) -> Run:
        return self.lab.reference(self.repairs)

    def findings(self) -> Iterator[Finding]:
        # Before any repair of the arguments, which would hide that they stay on one device.
        yield from placement_findings(self.subject.module, self.run)
        while any(self.run.misfit) and (
            self._widen() or self._evaluate_normalisers() or self._hand_out_differently()
        ):
            pass
        run, reference = self.run, self.reference
        yield from self._found
        yield from placement_findings(self.subject.module, run)
        yield from replication.confirmed(self.lab, run)
        yield from results.gather_findings(reference, run)
        if run.error:
            yield from crashes.explain(self.lab, run)
            return
        if run.distance:
            yield from self._explain_values()
        yield from self._compare_state()
        if self.thorough:
            yield from self._compare_gradients()
            yield from races.race_findings(self.lab, run)

    def _try(self, repairs: Repairs, **options: bool) -> ParallelRun:
        return self.lab.parallel(self.gpus, repairs, **options)

    def _adopt(self, run: ParallelRun) -> bool:
        self.run, self.repairs = run, run.repairer.repairs
        return True

    def _widen(self) -> bool:
        """Switch to float64 if that shows a slight difference to be rounding."""
        wide = replace(self.repairs, double=True)
        if self.repairs.double or not self.run.distance:
            return False
        if not results.is_slight(self.reference, self.run):
            return False
        if self.lab.reference(wide).error:
            return False
        run = self._try(wide)
        return run.distance < self.run.distance and self._adopt(run)

    def _divergences(self, repairs: Repairs) -> list[Divergence]:
        run = self._try(repairs, log=True)
        return [] if run.error else divergences(self.lab.alone(repairs, log=True), run)

    def _evaluate_normalisers(self) -> bool:
        """Put hand-written batch normalisation in eval mode, to see what lies behind it.

        That is any layer that mixes samples, keeps statistics, and stops mixing in eval mode.
        """
        keepers = {
            path.rpartition(".")[0]
            for path, change in self.reference.changes.items()
            if getattr(change.after, "is_floating_point", bool)()
        } - set(self.reference.probes[0].normalised)
        if self.run.error or not self.run.distance or not keepers:
            return False
        repairs, found = self.repairs, []
        while mixing := [d for d in self._divergences(repairs) if d.step.layer in keepers]:
            fresh = {d.step.layer for d in mixing} - repairs.evaluating
            if not fresh:
                return False
            # One layer hides the next, so take all that mix at the same lines of code.
            twins = {layer for layer in keepers if self._is_like(layer, fresh)}
            repairs = replace(repairs, evaluating=repairs.evaluating | twins)
            found += [(sorted(twins), mixing[0].step.site)]
        evaluated = self.lab.reference(repairs)
        if not found or evaluated.error or _shapes(evaluated) != _shapes(self.reference):
            return False
        self._found += [replication.batch_statistics(paths, site) for paths, site in found]
        return self._adopt(self._try(repairs))

    def _is_like(self, path: str, others: set[str]) -> bool:
        module = self.subject.module
        kinds = {type(module.get_submodule(other)) for other in others}
        return type(self.run.call.before.by_path[path].value) in kinds

    def _hand_out_differently(self) -> bool:
        """Look for a way to hand out the arguments that gives the single-device result."""
        if self.run.call.stage == "replicate":
            return False
        stock, best = self.run, self.run
        for number, plan in enumerate(arguments.plans(self.subject)):
            run = self._try(replace(self.repairs, plan=plan))
            # Only the obvious plan is believed if it merely brings the result closer.
            is_obvious = number == 0 and plan.batch == self.subject.batch
            if run.misfit < best.misfit and (is_obvious or not run.distance):
                best = run
            if not any(best.misfit):
                break
        if best is stock:
            return False
        best = self._without_needless_shares(best)
        plan = best.repairer.repairs.plan
        symptom = results.symptom(self.reference, stock)
        site = error_site(min(stock.call.errors.items())[1]) if stock.call.errors else None
        if not stock.error and any(isinstance(share, int) for share in plan.shares.values()):
            for divergence in self._divergences(self.repairs)[:1]:
                site = divergence.step.site
                symptom += (
                    f" `{divergence.step.name}` combines the rows along dim {stock.call.dim}."
                )
        self._found += arguments.plan_findings(self.subject, plan, stock, symptom, site)
        return self._adopt(best)

    def _without_needless_shares(self, run: ParallelRun) -> ParallelRun:
        for path in list(run.repairer.repairs.plan.shares):
            plan = run.repairer.repairs.plan
            rest = {other: share for other, share in plan.shares.items() if other != path}
            if rest:
                simpler = self._try(replace(self.repairs, plan=Plan(plan.batch, rest)))
                run = simpler if simpler.misfit <= run.misfit else run
        return run

    def _is_random(self) -> bool:
        reference = self.reference
        return reference.random or not close(
            self.lab.alone(self.repairs).outputs, reference.outputs
        )

    def _explain_values(self) -> Iterator[Finding]:
        run, reference = self.run, self.reference
        wrong = [path for path, found in run.matches.items() if found.distance]
        path, symptom = wrong[0], results.symptom(reference, run)
        found = self._divergences(self.repairs)
        if self._is_random():
            found = [divergence for divergence in found if divergence.why == "mixes"]
            if not found and all(run.matches[path].how == "values" for path in wrong):
                yield finding("random-output", path, f"`{path}` depends on random numbers.")
                return
        elif not self._replicas_are_faithful():
            yield finding("unexplained", path, symptom)
            return
        if run.call.dim == 0 and any(map(crashes.lost_batch_axis, run.parts.values())):
            yield finding("shard-too-small", path, symptom, found[0].step.site if found else None)
        elif found and found[0].step.name == "batch_norm":
            return  # batch statistics along another axis, which have their note
        elif found and found[0].why != "foreign":
            step = found[0].step
            where = f"`{step.name.strip('_')}`" + (f" in `{step.layer}`" if step.layer else "")
            if found[0].why == "mixes":
                kind = "mixes-samples"
                cause = f"{where} combines rows, and each replica has only its {listing(run.rows)}."
            else:
                kind, cause = (
                    "shard-dependent",
                    f"{where} is given a number that the shard decides.",
                )
            yield finding(kind, step.layer or path, f"{symptom} The cause: {cause}", step.site)
        else:
            cause = "One device gives the same wrong result when it is given one shard alone."
            yield finding("shard-dependent", path, f"{symptom} {cause}")

    def _replicas_are_faithful(self) -> bool:
        """Whether each replica returned what the original returns for the same shard."""
        for index in range(len(self.run.call.replicas)):
            alone = self.lab.on_shard(self.run, index)
            own = {path: parts[index] for path, parts in self.run.parts.items()}
            if alone.error or not all(close(own[p], alone.outputs.get(p)) for p in own):
                return False
        return True

    def _compare_state(self) -> Iterator[Finding]:
        training = replace(self.repairs, evaluating=frozenset())
        run = self._try(training) if self.repairs.evaluating else self.run
        if not run.error:
            reference = self.lab.reference(training)
            agree = not self.run.distance and not reference.random
            yield from StateComparison(self.lab, reference, run, agree).findings()

    def _compare_gradients(self) -> Iterator[Finding]:
        run, reference = self.run, self.reference
        if run.gradients is None and run.backward_error is None:
            run = self._try(self.repairs, backward=True)
        compare = all(found.rebuilt is not None for found in run.matches.values())
        differ = compare and gradient_gaps(run.gradients or {}, reference.gradients or {})
        wide = replace(self.repairs, double=True)
        if differ and run.gradients and not self.lab.reference(wide).error:
            run, reference = self._try(wide, backward=True), self.lab.reference(wide)
        yield from results.gradient_findings(reference, run, compare and not reference.random)


def _shapes(run: Run) -> dict[str, object]:
    return {path: getattr(value, "shape", None) for path, value in run.outputs.items()}
