"""The gap between the ranks' copies, by layer and step, in a table of bounded size."""

from dataclasses import dataclass, field

from .log import Event, RankLog
from .replicas import compared_steps, optimizers, uses_join

_MOST_COLUMNS = 48


@dataclass
class Gaps:
    """Each number is the largest distance between two copies, as a share of the weights' size."""

    by_layer: dict[str, dict[int, float]] = field(default_factory=dict)  # then by column
    steps: int = 0
    steps_per_column: int = 1
    first: tuple[int, str] | None = None  # the step and weight at which copies first part

    def add(self, step: int, name: str, size: float) -> None:
        self.steps = max(self.steps, step)
        if step > _MOST_COLUMNS * self.steps_per_column:
            self.steps_per_column *= 2
            for layer, old in self.by_layer.items():
                self.by_layer[layer] = {
                    at // 2: max(old.get(at, 0), old.get(at ^ 1, 0)) for at in old
                }
        row = self.by_layer.setdefault(name.rpartition(".")[0] or name, {})
        column = (step - 1) // self.steps_per_column
        row[column] = max(row.get(column, 0), size)


def measure(logs: list[RankLog]) -> tuple[Gaps, Event | None]:
    """Also gives the step at which copies first part."""
    gaps, parting, joins = Gaps(), None, uses_join(logs)
    for optimizer in optimizers(logs):
        for step in compared_steps(logs, optimizer):
            if joins and not step.is_aligned:
                break
            event = step.events[0]
            for copies in step.copies:
                gaps.add(event["number"], copies.name, copies.gap("after") * copies.has_parted)
                if copies.has_parted and (parting is None or event["n"] < parting["n"]):
                    parting, gaps.first = event, (event["number"], copies.name)
    return gaps, parting
