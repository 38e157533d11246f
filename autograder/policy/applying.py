"""Puts a policy's rules on the course's lessons, and its extensions on students."""

from collections.abc import Iterable
from dataclasses import replace

from autograder.catalogue import Course, LessonInfo, LessonRules, select_lessons
from autograder.errors import GradingError
from autograder.policy.file import LessonPolicy, Policy
from autograder.store.facts import Student


def with_policy(course: Course, policy: Policy) -> Course:
    """Lessons that the policy leaves out are kept, so that their notebooks are recognised."""
    keys: dict[str, str] = {}
    for key in policy.lessons:
        try:
            (name,) = select_lessons(course, [key])
        except GradingError as error:
            raise policy.refusal(f"lessons.{key}:", str(error)) from None
        if keys.setdefault(name, key) != key:
            raise policy.refusal(f"lessons.{key}", f"and lessons.{keys[name]} are both {name}")
    return {name: _lesson(lesson, policy, keys.get(name)) for name, lesson in course.items()}


def _lesson(lesson: LessonInfo, policy: Policy, key: str | None) -> LessonInfo:
    own, where = LessonPolicy() if key is None else policy.lessons[key], f"lessons.{key}"
    names = {item.id.partition("/")[2]: item.id for item in lesson.exercises}
    optional = {names.get(name, name) for name in own.optional}
    for unknown in sorted(optional - set(names.values())):
        problem = f"names {unknown!r}, but the lesson's exercises are {', '.join(names)}"
        raise policy.refusal(f"{where}.optional", problem)
    if len(optional) == len(names):
        raise policy.refusal(f"{where}.optional", "leaves no exercise. Set weight = 0 instead")
    due = own.due and policy.in_utc(own.due, f"{where}.due")
    extensions = {}
    for student, moment in own.extensions.items():
        extensions[student] = policy.in_utc(moment, at := f"{where}.extensions.{student}")
        if due is None or extensions[student] < due:
            raise policy.refusal(at, "needs a due date that comes before it")
    exercises = tuple(
        replace(
            item,
            points=0 if item.id in optional else item.points,
            optional=item.id in optional,
            earns_in_part=item.earns_in_part or policy.partial_credit,
        )
        for item in lesson.exercises
    )
    is_set = key is not None or not policy.lessons
    rules = LessonRules(
        is_set, own.weight, due, extensions, policy.late_penalty_per_day, policy.timezone
    )
    return replace(lesson, exercises=exercises, rules=rules)


def lessons_set(course: Course, wanted: Iterable[str] = ()) -> list[str]:
    """The wanted lessons, which the policy has to include. With none wanted, all that it does."""
    names = select_lessons(course, wanted)
    for name in names:
        if not course[name].rules.is_set:
            raise GradingError(f"{name} is not among the lessons that the course file lists")
    return names or [name for name, lesson in course.items() if lesson.rules.is_set]


def with_students(course: Course, students: list[Student]) -> tuple[Course, list[str]]:
    """Name each extension by its student's key. Also gives the faults of those that name none."""
    named, faults = {}, []
    for name, lesson in course.items():
        extensions = {}
        for word, moment in lesson.rules.extensions.items():
            found = students_called(word, students)
            if len(found) == 1:
                extensions[found[0].key] = moment
            else:
                who = " or ".join(student.key for student in found) or "no student so far"
                faults.append(
                    f"The extension for {word!r} in {name} cannot be applied: that is {who}"
                )
        named[name] = replace(lesson, rules=replace(lesson.rules, extensions=extensions))
    return named, faults


def students_called(word: str, students: list[Student]) -> list[Student]:
    """By the name in the results, or else by anything that a roster or an LMS calls them."""

    def names(student: Student) -> set[str]:
        person = student.person
        own = person.name, person.id, person.login, person.email, person.canvas_id
        return {each.casefold() for each in (student.key, *own, person.email.partition("@")[0])}

    exact = [student for student in students if word == student.key]
    return exact or [student for student in students if word and word.casefold() in names(student)]
