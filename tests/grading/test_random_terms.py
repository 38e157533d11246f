"""Random terms, against a model of the rules that knows only what each student handed in."""

import random
import re
from collections import defaultdict

import pytest

from tests.grading.handins import COURSE, solving, worth
from tests.seeds import each_seed

pytestmark = pytest.mark.xdist_group("grading-term")

LESSONS = [COURSE[name] for name in sorted(COURSE)[1:4]]
BOOKS = {(x.name, count): solving(count, x).text() for x in LESSONS for count in range(3)}
CLASS = ["ada", "bob_2", "20261234_cy", "20261256_dee", "eve"]


def random_batch(dice):
    """The files, and each student's readable notebooks as {lesson: exercises solved}."""
    week, files, solved = dice.choice(LESSONS), {}, {}
    for student in dice.sample(CLASS, dice.choice([1, 2, 4, 5, 5])):
        lesson = week if dice.random() < 0.8 else dice.choice(LESSONS)
        count, luck = dice.choice([0, 1, 2, 2]), dice.random()
        solved[student] = {}
        if luck < 0.1:
            files[f"{student}/{lesson.name}.pdf"] = "%PDF"
        elif luck < 0.2:
            files[f"{student}/{lesson.name}.ipynb"] = BOOKS[lesson.name, count][:3000]
        else:
            name = dice.choice(["/work.ipynb", ".ipynb", f"_{lesson.name}.ipynb"])
            files[student + name] = BOOKS[lesson.name, count]
            solved[student][lesson.name] = count
        if (stray := dice.choice(LESSONS)) is not lesson and dice.random() < 0.2:
            solved[student][stray.name] = dice.choice([0, 0, 1])
            files[f"{student}/stray.ipynb"] = BOOKS[stray.name, solved[student][stray.name]]
    named = dice.choice([None, None, week.name, dice.choice(LESSONS).name])
    return files, solved, named


def hand_in(history, count, folder):
    """Work that came from this folder before does not displace later work from another folder."""
    if history and history[-1][0] == count:
        history.pop()
    elif history and history[-1][1] != folder and (count, folder) in history:
        return
    history.append((count, folder))


@each_seed(12)
@pytest.mark.slow
def test_no_student_is_lost_and_no_mark_goes_down_unlisted(term, seed):
    dice = random.Random(seed)
    points, histories, seen, graded = {}, defaultdict(list), set(), 0
    due = ""
    for _ in range(10):
        files, solved, named = random_batch(dice)
        flags = ("--lesson", named) if named else ()
        folder = dice.choice(["in", "late"])
        term.grade(files, *flags, folder=folder, status=None)
        if term.refused:
            assert "so nothing was graded" in term.said and named
            continue
        graded += 1
        # Work on a lesson that does not count yet has no mark that could fall.
        before, was_due, seen = dict(points), due, seen | set(solved)
        for student, lessons in solved.items():
            for name, count in lessons.items():
                if count and named in (None, name):
                    history = histories[student, name]
                    hand_in(history, count, folder)
                    points[student, name] = worth(history[-1][0], COURSE[name])

        assert set(term.totals()) == seen
        due = re.search(r"Lessons: ([^.]*)\.", term.said)[1]
        for name in (x.name for x in LESSONS):
            if name[:2] in due:
                assert term.totals(name) == {s: points.get((s, name), 0) for s in seen}
            elif any(lesson == name for _, lesson in points):
                assert f"{name} does not count" in term.said
        lowered = {
            student
            for (student, name), old in before.items()
            if name[:2] in was_due and points[student, name] < old
        }
        assert set(re.findall(r"Lowered for (\w+):", term.said)) == lowered
        listed = term.page().partition("Marks that went down")[2].partition("</ul>")[0]
        assert all(f">{student}<" in listed for student in lowered)
    assert graded >= 4
