"""The error that `dp-grade` shows as one line, without a traceback."""


class GradingError(Exception):
    """The command cannot go on, for a reason that the instructor can act on."""


class LessonAbsent(GradingError):
    """The lesson that was named is not what the batch holds."""

    def __init__(self, who: str, lesson: str, held: str) -> None:
        super().__init__(f"{who} handed in {lesson}, so nothing was graded. The batch holds {held}")
        self.lesson, self.held = lesson, held
