"""Random terms in Canvas and in Moodle, with every upload imported by that system's own rules.

The expected marks come from a model that knows only what each student handed in, and when.
"""

import math
import random
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from tests.grading.handins import COURSE, mark_by_hand, solving
from tests.grading.lms_models import MAXIMUM, Canvas, Moodle
from tests.seeds import each_seed

pytestmark = pytest.mark.xdist_group("grading-term")

LESSONS = [COURSE[name] for name in sorted(COURSE)[1:4]]
BOOKS = {(x.name, count): solving(count, x).text() for x in LESSONS for count in range(3)}
CLASS = ["ada", "bob", "cy", "dee", "eve"]
DUE = datetime(2027, 2, 1, 23, 59, tzinfo=UTC)


@dataclass
class Rules:
    weight: float = 1
    first_is_optional: bool = False
    days_earlier: int = 0


class RandomTerm:
    def __init__(self, term, lms, dice):
        self.term, self.lms, self.dice = term, lms, dice
        self.open = []  # the lessons whose assignment has been downloaded
        self.rules, self.penalty = {x.name: Rules() for x in LESSONS}, 0.1
        self.clock = DUE - timedelta(days=1)
        self.solved = {}  # how many exercises count, by student and lesson
        self.first_seen = {}  # when each such notebook first came
        self.by_hand, self.set_aside, self.forgotten = {}, {}, set()
        self.totals, self.unsettled = {}, set()
        self.write_course_file()

    def hand_in(self):
        lesson = self.dice.choice([*self.open, *LESSONS[len(self.open) :][:1] * 3])
        is_first = lesson not in self.open
        self.clock += timedelta(hours=self.dice.choice([5, 30]))
        students = self.dice.sample(CLASS, 4 if is_first else self.dice.choice([1, 2, 3]))
        for at, student in enumerate(students):
            if (student, lesson.name) not in self.set_aside:
                count = self.dice.choice([1, 2] if is_first and at else [0, 1, 2, None])
                self.submit(student, lesson, count)
        self.open += [lesson] * is_first
        flags = self.dice.choice([(), ("--lesson", lesson.name)])
        self.term.grade(self.lms.download(lesson), *flags, roster=self.lms.roster(lesson))

    def submit(self, student, lesson, count):
        """A `count` of None is a file that was cut short."""
        text = BOOKS[lesson.name, count or 0]
        files = {f"{lesson.name}.ipynb": text[:3000] if count is None else text}
        # A whole folder also holds earlier lessons, as they were handed in or as old drafts.
        for other in self.open if self.dice.random() < 0.5 else []:
            if other is not lesson and self.solved.get((student, other.name)):
                files[f"{other.name}.ipynb"] = BOOKS[other.name, self.dice.choice([0, 1, 2])]
        self.lms.submit(student, lesson, files, self.clock)
        if count:
            self.solved[student, lesson.name] = count
            self.first_seen.setdefault((student, lesson.name, count), self.clock)

    def edit_the_rules(self):
        rules = self.rules[self.dice.choice(self.open).name]
        rules.weight = self.dice.choice([0.5, 1, 2])
        rules.first_is_optional = self.dice.random() < 0.5
        rules.days_earlier = self.dice.choice([0, 0, 2])
        self.penalty = self.dice.choice([0, 0.1, 0.1, 0.25])
        self.write_course_file()
        self.term.run("report")

    def mark_one_by_hand(self):
        student, name = self.dice.choice(sorted(self.solved))
        if student not in self.forgotten:
            self.by_hand[student, name] = score = self.dice.choice([0, 0.5])
            lesson = COURSE[name]
            mark_by_hand(self.term.out, self.key(student), lesson, lesson.exercises[1], score)
        self.term.run("report")

    def forget_a_student(self):
        student = self.dice.choice(sorted(self.solved))[0]
        undo = ["--undo"] if student in self.forgotten else []
        self.forgotten ^= {student}
        self.term.run("forget", "--student", self.key(student), *undo)

    def forget_one_piece_of_work(self):
        student, name = pair = self.dice.choice(sorted({*self.solved, *self.set_aside}))
        words = "forget", "--student", self.key(student), "--lesson", name
        if pair in self.set_aside:
            self.solved[pair] = self.set_aside.pop(pair)
            self.term.run(*words, "--undo")
        elif len(self.solved) > 1:
            self.set_aside[pair] = self.solved.pop(pair)
            self.term.run(*words)

    def settle(self):
        self.term.run("settle", "--all")
        self.unsettled.clear()

    def write_course_file(self):
        lines = [f"late_penalty_per_day = {float(self.penalty)}"]
        for lesson in LESSONS:
            rules = self.rules[lesson.name]
            lines += [f"[lessons.{lesson.name[:2]}]", f"weight = {rules.weight}"]
            lines.append(f"due = {(DUE - timedelta(days=rules.days_earlier)).isoformat()}")
            if rules.first_is_optional:
                lines.append(f'optional = ["{lesson.exercises[0].id}"]')
        (self.term.home / "course.toml").write_text("\n".join(lines))

    def key(self, student):
        """What the results call them, which depends on whether they handed in at first."""
        (path,) = self.term.out.glob(f".grader/students/{student}*.json")
        return path.stem

    def share(self, student, lesson):
        """Of the lesson's points."""
        if not (count := self.solved.get((student, lesson.name))):
            return 0
        earned = [item.points * (at < count) for at, item in enumerate(lesson.exercises)]
        earned[1] = self.by_hand.get((student, lesson.name), earned[1])
        rules = self.rules[lesson.name]
        delay = self.first_seen[student, lesson.name, count] - DUE
        days = max(math.ceil(delay / timedelta(days=1)) + rules.days_earlier, 0)
        kept = 1 if self.lms.name == "Canvas" else max(1 - days * self.penalty, 0)
        return kept * sum(earned[rules.first_is_optional :]) / self.points(lesson)

    def points(self, lesson):
        counted = lesson.exercises[self.rules[lesson.name].first_is_optional :]
        return sum(item.points for item in counted)

    def check(self):
        term, lms = self.term, self.lms
        grades_before, totals_before = dict(lms.grades), self.totals
        lms.import_uploads(term.out)
        shown, self.totals = self.grades_in_the_report(), {}
        for student in set(CLASS) - self.forgotten:
            key = self.key(student)
            for lesson in self.open:
                pair, share = (student, lesson.name), self.share(student, lesson)
                self.totals[pair] = term.totals(lesson.name)[key]
                worth = self.points(lesson) * self.rules[lesson.name].weight
                assert self.totals[pair] == pytest.approx(share * worth, abs=1e-3), pair
                assert lms.grades.get(pair) == shown[key, lesson.name[:2]], pair
                assert (lms.grades.get(pair) or 0) == pytest.approx(share * MAXIMUM, abs=0.011)
        assert len(term.totals()) == len(CLASS) - len(self.forgotten)

        for before, after in ((grades_before, lms.grades), (totals_before, self.totals)):
            for (student, name), old in before.items():
                if after.get((student, name), 0) < old:
                    assert f"Lowered for {self.key(student)}: {name}" in term.said
                    self.unsettled.add(self.key(student))
        listed = term.page().partition("Marks that went down")[2].partition("<h2>")[0]
        assert all(f">{key}<" in listed for key in self.unsettled)

    def grades_in_the_report(self):
        table = self.term.page().partition('<table id="lms">')[2]
        lessons = re.findall(rf">{self.lms.name} (\d\d)<", table)
        shown = {}
        for row in table.split("<tr>")[2:]:
            key = re.search(r">([^<>]+)</a>", row)[1]
            cells = re.findall(r'class="right">([^<]*)<', row)
            for lesson, cell in zip(lessons, cells, strict=True):
                shown[key, lesson] = float(cell) if cell[0].isdigit() else None
        return shown


@each_seed(8)
@pytest.mark.parametrize("system", [Canvas, Moodle])
@pytest.mark.slow
def test_the_lms_holds_what_the_report_shows_and_every_fall_is_listed(
    term, monkeypatch, system, seed
):
    monkeypatch.chdir(term.home)
    played = RandomTerm(term, system(CLASS, LESSONS), random.Random(seed))
    others = [played.mark_one_by_hand, played.forget_a_student, played.forget_one_piece_of_work]
    actions = [*[played.hand_in] * 5, *[played.edit_the_rules] * 2, *others, played.settle]
    for action in (played.hand_in, *played.dice.choices(actions, k=15)):
        action()
        played.check()
    assert len(played.open) > 1 and played.lms.grades
