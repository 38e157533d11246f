"""The exercises of 50_my_lesson. Students get this file, so keep answers out of it."""

from typing import Any

from dp_lessons.exercises import Exercise, Lesson, Mistake
from dp_lessons.exercises.trial import Trial


def _test_count(make: Any, t: Trial) -> None:
    """Runs once for each visible and hidden case. `t` has that case's GPUs, shapes and seed."""
    counter = make()
    for _ in range(t.width):
        t.call(counter, t.batch())  # under DataParallel; fails unless several replicas ran
    lost = Mistake("count is lost", "Which object does `self.calls += 1` change in a replica?")
    t.equal("calls", int(counter.calls), t.width, lost)


LESSON = Lesson(
    "50_my_lesson",
    "My lesson",
    "A count of calls that stays at 0",
    (
        Exercise(
            "my-lesson/count",
            "Count the calls",
            answer="Counter",
            points=2,
            minutes=5,
            test=_test_count,
            hints=("Can an int change in place?", "A buffer can."),
        ),
    ),
)
