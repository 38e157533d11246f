"""Grading speed against stock nbgrader, and how it grows with the class and with a notebook."""

import argparse
import csv
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import nbformat
import psutil
from nbgrader.api import Grade, Gradebook

from autograder.release import build_release
from autograder.store.gradebook import COURSE_ID
from dp_lessons.exercises import Lesson
from dp_lessons.lessons import all_lessons
from dp_lessons.sources import known_answers

STUDENTS = 10
CORES = 2
LESSONS = ["01", "02", "04", "12", "14"]  # the last two run on several ranks


@dataclass
class Cost:
    seconds: float
    megabytes: float  # peak resident size: the command's process and its direct children
    own_megabytes: float  # the command's process alone


def own_cell(source: str) -> nbformat.NotebookNode:
    return nbformat.v4.new_code_cell(source, metadata={"dp_lessons": {"role": "own"}})


def write_class(course: Path, lessons: list[Lesson], size: int, struggling: bool = False) -> Path:
    """Every exercise is attempted, and no two notebooks are alike, so none comes from the cache.

    A `struggling` class is mostly wrong and adds cells of its own.
    """
    choices = random.Random(0)
    for lesson in lessons:
        released = course / "release" / lesson.name / f"{lesson.name}.ipynb"
        notebook = nbformat.read(released, as_version=4)
        if struggling:
            for at in (len(notebook.cells), len(notebook.cells) // 2):
                notebook.cells.insert(
                    at, own_cell("tried = torch.randn(4, 3)\nprint(tried.mean())")
                )
        exercises = {exercise.id: exercise for exercise in lesson.exercises}
        for number in range(size):
            for cell in notebook.cells:
                if cell.metadata.dp_lessons.role == "answer":
                    exercise = exercises[cell.metadata.dp_lessons.exercise]
                    others = [answer.source for answer in known_answers(exercise.id)]
                    right = choices.random() < (0.2 if struggling else 0.6) or not others
                    text = exercise.reference() if right else choices.choice(others)
                    cell.source = f"{text}\nstudent_number = {number}"
            folder = course / "submitted" / f"s{number:03}" / lesson.name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / released.name).write_text(json.dumps(notebook), encoding="utf-8")
    return course / "submitted"


def measure(folder: Path, *command: str, memory: bool = False) -> Cost:
    started, peak, own = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as log:
        run = psutil.Popen([sys.executable, "-m", *command], cwd=folder, stdout=log, stderr=log)
        while memory and run.poll() is None:
            try:
                own = max(own, run.memory_info().rss)
                peak = max(peak, sum(p.memory_info().rss for p in [run, *run.children()]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.25)
        if run.wait():
            log.seek(0)
            sys.exit(log.read().decode())
    return Cost(time.perf_counter() - started, peak / 2**20, own / 2**20)


def stock_nbgrader(root: Path) -> tuple[float, dict[tuple[str, str], float]]:
    """Its seconds, and its scores by student and cell.

    It grades one notebook at a time, so the class is shared out among one copy for each core.
    """
    copies = [root / f"stock-{number}" for number in range(CORES)]
    students = sorted((root / "course" / "submitted").iterdir())
    for number, copy in enumerate(copies):
        shutil.copytree(root / "course", copy, ignore=shutil.ignore_patterns("submitted"))
        for student in students[number::CORES]:
            shutil.copytree(student, copy / "submitted" / student.name)
    with ThreadPoolExecutor(CORES) as pool:
        costs = list(pool.map(lambda copy: measure(copy, "nbgrader", "autograde", "*"), copies))

    scores = {}
    for copy in copies:
        with Gradebook(f"sqlite:///{copy / 'gradebook.db'}", COURSE_ID) as gradebook:
            for grade in gradebook.db.query(Grade):
                scores[grade.student.id, grade.name] = grade.score
    # The mean, since with a larger class the copies would finish together.
    return statistics.mean(cost.seconds for cost in costs), scores


def differing_marks(stock: dict[tuple[str, str], float], out: Path) -> int:
    differing = 0
    with (out / "grades.csv").open(encoding="utf-8") as ours:
        for row in csv.DictReader(ours):
            if row["status"] != "needs_marking":
                cell = row["exercise"].replace("/", "-") + "-check"
                differing += not row["score"] or stock[row["student"], cell] != float(row["score"])
    return differing


def show(name: str, value: float, target: str, met: bool) -> bool:
    print(f"{name:<44}{value:8.2f}   target {target:<8}{'' if met else 'MISSED'}")
    return met


def against_stock(root: Path, lessons: list[Lesson], struggling: bool = False) -> bool:
    build_release(root / "course", lessons)
    submitted = write_class(root / "course", lessons, STUDENTS, struggling)
    grade = ("autograder", "grade", str(submitted), "--out", "ours")
    first = measure(root, *grade).seconds
    second = statistics.median(measure(root, *grade).seconds for _ in range(3))
    stock, scores = stock_nbgrader(root)
    print(
        f"{STUDENTS} {'struggling' if struggling else 'typical'} students, "
        f"lessons {', '.join(lesson.name[:2] for lesson in lessons)}, on {CORES} cores: "
        f"nbgrader {stock:.1f} s, dp-grade {first:.1f} s, again {second:.2f} s"
    )
    differing = differing_marks(scores, root / "ours")
    return all(
        [
            show("throughput / nbgrader autograde's", stock / first, ">= 5", stock / first >= 5),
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


def long_notebook(root: Path, lesson: Lesson) -> bool:
    """Each added cell uses the one before, and a wrong answer makes the grader run all twice."""
    build_release(root, [lesson])
    (path,) = write_class(root, [lesson], 1, struggling=True).rglob("*.ipynb")
    notebook, costs = nbformat.read(path, as_version=4), []
    cells = notebook.cells
    for size in (200, 2000):
        added = [
            own_cell(f"v{n} = v{n - 1} + 1" if n else "v0 = 0") for n in range(size - len(cells))
        ]
        notebook.cells = added + cells
        path.write_text(json.dumps(notebook), encoding="utf-8")
        costs.append(measure(root, "autograder", "grade", ".", "--out", str(size), memory=True))
        print(f"A notebook of {size} cells: {costs[-1].seconds:.1f} s")
    slower, memory = costs[1].seconds / costs[0].seconds, costs[1].own_megabytes
    return all(
        [
            show("time for 2,000 cells / time for 200", slower, "<= 15", slower <= 15),
            show("MB in the main process", memory, "< 500", memory < 500),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", default=LESSONS, help="their numbers")
    parts = ("stock", "struggling", "cells", "scale")
    parser.add_argument("--only", choices=parts, action="append", help="default: all of them")
    parser.add_argument("--scale", dest="only", action="append_const", const="scale")
    args = parser.parse_args()
    lessons = [lesson for lesson in all_lessons() if lesson.name[:2] in args.lessons]
    if not lessons:
        parser.error("name lessons by their two digits")
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    os.environ["OMP_NUM_THREADS"] = "1"  # so that nbgrader's kernels do not crowd each other out
    runs = {
        "stock": lambda root: against_stock(root, lessons),
        "struggling": lambda root: against_stock(root, lessons, struggling=True),
        "cells": lambda root: long_notebook(root, lessons[0]),
        "scale": lambda root: scaling(root, lessons[0]),
    }
    met = []
    for part in args.only or parts:
        with tempfile.TemporaryDirectory() as scratch:
            met.append(runs[part](Path(scratch)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
