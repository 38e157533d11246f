"""Grading speed against stock nbgrader, and with --scale, how it grows with the class."""

import argparse
import csv
import json
import os
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import nbformat
import psutil
from nbgrader.api import Gradebook

from autograder.answers import known_answers
from autograder.gradebook import COURSE_ID
from autograder.release import build_release
from dp_lessons.exercises import Lesson
from dp_lessons.lessons import all_lessons

STUDENTS = 10
CORES = 2


@dataclass
class Cost:
    seconds: float
    megabytes: float  # peak resident size: the command's process and its direct children


def write_class(course: Path, lessons: list[Lesson], size: int) -> Path:
    """Every exercise is attempted, and no two answers are alike, so none is served from cache."""
    choices = random.Random(0)
    for lesson in lessons:
        released = course / "release" / lesson.name / f"{lesson.name}.ipynb"
        notebook = nbformat.read(released, as_version=4)
        exercises = {exercise.id: exercise for exercise in lesson.exercises}
        for number in range(size):
            for cell in notebook.cells:
                if cell.metadata.dp_lessons.role == "answer":
                    exercise = exercises[cell.metadata.dp_lessons.exercise]
                    others = [answer.source for answer in known_answers(exercise.id)]
                    right = choices.random() < 0.6 or not others
                    text = exercise.reference() if right else choices.choice(others)
                    cell.source = f"{text}\nstudent_number = {number}"
            folder = course / "submitted" / f"s{number:03}" / lesson.name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / released.name).write_text(json.dumps(notebook), encoding="utf-8")
    return course / "submitted"


def measure(folder: Path, *command: str, memory: bool = False) -> Cost:
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        run = psutil.Popen([sys.executable, "-m", *command], cwd=folder, stdout=log, stderr=log)
        while memory and run.poll() is None:
            try:
                peak = max(peak, sum(p.memory_info().rss for p in [run, *run.children()]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.25)
        if run.wait():
            log.seek(0)
            sys.exit(log.read().decode())
    return Cost(time.perf_counter() - started, peak / 2**20)


def differing_marks(course: Path, out: Path) -> int:
    with (
        Gradebook(f"sqlite:///{course / 'gradebook.db'}", COURSE_ID) as stock,
        (out / "grades.csv").open(encoding="utf-8") as ours,
    ):
        differing = 0
        for row in csv.DictReader(ours):
            if row["status"] != "needs_marking":
                cell = row["exercise"].replace("/", "-") + "-check"
                grade = stock.find_grade(cell, row["lesson"], row["lesson"], row["student"])
                differing += grade.score != float(row["score"])
        return differing


def show(name: str, value: float, target: str, met: bool) -> bool:
    print(f"{name:<44}{value:8.2f}   target {target:<8}{'' if met else 'MISSED'}")
    return met


def against_stock(root: Path, lessons: list[Lesson]) -> bool:
    build_release(root, lessons)
    grade = ("autograder", "grade", str(write_class(root, lessons, STUDENTS)), "--out", "ours")
    first = measure(root, *grade).seconds
    second = statistics.median(measure(root, *grade).seconds for _ in range(3))
    stock = measure(root, "nbgrader", "autograde", "*").seconds
    print(
        f"{STUDENTS} students, lessons {', '.join(lesson.name[:2] for lesson in lessons)}: "
        f"nbgrader {stock:.1f} s, dp-grade {first:.1f} s, again {second:.2f} s"
    )
    differing = differing_marks(root, root / "ours")
    return all(
        [
            show("throughput / nbgrader autograde's", stock / first, ">= 8", stock / first >= 8),
            show("unchanged run / first run", second / first, "< 0.1", second / first < 0.1),
            show("marks that differ", differing, "0", differing == 0),
        ]
    )


def scaling(root: Path, lesson: Lesson) -> bool:
    build_release(root, [lesson])
    costs = []
    for size in (30, 300):
        submitted = str(write_class(root, [lesson], size))
        cost = measure(root, "autograder", "grade", submitted, "--out", str(size), memory=True)
        print(
            f"{size} students, lesson {lesson.name}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB"
        )
        costs.append(cost)
    slower, larger = costs[1].seconds / costs[0].seconds, costs[1].megabytes / costs[0].megabytes
    return all(
        [
            show("time for 300 / time for 30", slower, "<= 11", slower <= 11),
            show("memory for 300 / memory for 30", larger, "<= 1.1", larger <= 1.1),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", default=["01", "02", "04"], help="their numbers")
    parser.add_argument("--scale", action="store_true", help="30 and 300 students, first lesson")
    args = parser.parse_args()
    lessons = [lesson for lesson in all_lessons() if lesson.name[:2] in args.lessons]
    if not lessons:
        parser.error("name lessons by their two digits")
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        return (
            0 if (scaling(root, lessons[0]) if args.scale else against_stock(root, lessons)) else 1
        )


if __name__ == "__main__":
    sys.exit(main())
