"""Tables, upload files and pages."""

import nbformat

from autograder.answers import known_answers
from autograder.hidden import HIDDEN_CASES
from tests.grading.handins import (
    COURSE,
    FILE,
    FIRST,
    LESSON,
    SECOND,
    Book,
    both,
    grades,
    right,
    table,
    write,
    wrong,
    zipped,
)

EARNED = FIRST.points + SECOND.points


def test_names_and_output_stay_text(grade, tmp_path):
    names = ["=1+1", 'Smith, "Jr."', "<img src=x>", "a:b", "a?b"]
    book = both().answer(FIRST, "raise ValueError('<script>`<b>`')")
    out = tmp_path / "out"
    grade(zipped(tmp_path / "in.zip", {f"{name}/<i>.ipynb": book for name in names}), out)
    assert {row["student"] for row in table(out / "totals.csv")} == {"'=1+1", *names[1:]}
    pages = [path.read_text() for path in out.rglob("*.html")]
    assert len(pages) == len(names) + 1
    assert not any(tag in page for page in pages for tag in ("<img", "<script", "<i>", "<b></code"))
    assert sum("&lt;script&gt;" in page for page in pages) == len(names)
    for path in out.glob("autograded/*/*/*.ipynb"):
        nbformat.validate(nbformat.read(path, as_version=4))


def test_feedback_hides_the_hidden_checks(grade, tmp_path):
    seeds = [case.seed for case in HIDDEN_CASES["code"]]
    source = f"""{right(FIRST)}
def forward(self, *args, plain={FIRST.answer}.forward):
    if any(case.hidden for case in cases()):
        print("SEEN")
        raise ValueError("SEEN")
    return plain(self, *args)
def cases():
    import gc
    return [x.case for x in gc.get_objects() if type(x).__name__ == "Trial"]
{FIRST.answer}.forward = forward"""
    out = tmp_path / "out"
    grade(write(tmp_path / "in", {f"ada/{FILE}": Book().answer(FIRST, source)}), out)
    page = (out / "feedback" / "ada.html").read_text()
    assert "visible checks pass" in page and "ValueError" in page
    for text in (page, (out / "grades.csv").read_text()):
        assert not any(str(secret) in text for secret in ("SEEN", "HIDDEN", *seeds))
    assert "ValueError: SEEN" in next(out.glob("autograded/ada/*/*")).read_text()


def test_the_report_counts_passes_and_wrong_fixes(grade, tmp_path):
    lesson, item, known = next(
        (lesson, item, answer)
        for lesson in COURSE.values()
        for item in lesson.exercises
        for answer in known_answers(item.id)
        if answer.mistake
    )
    books = {name: Book(lesson=lesson).answer(item, known.source) for name in ("ada", "bob", "cy")}
    books["dee"] = Book(item, lesson=lesson)
    grade(write(tmp_path / "in", {f"{k}/x.ipynb": v for k, v in books.items()}), tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert f'<td>{item.id}</td><td class="right">3</td>' in page
    assert '<td class="right">25%</td>' in page


def test_canvas_round_trip(grade, tmp_path):
    column = f"Week 2: {LESSON.title} (345)"
    roster = (
        f'Student,ID,SIS User ID,SIS Login ID,Section,"{column}"\n    Points Possible,,,,,10\n'
        '"Solved, A",11,s1,sa,One,\n"Absent, B",12,s2,ab,One,\n'
    )
    write(tmp_path, {"roster.csv": roster})
    archive = zipped(
        tmp_path / "submissions.zip",
        {
            f"solveda_LATE_11_1000_{FILE}": both(),
            f"solveda_11_999_{FILE}": both().answer(FIRST, wrong(FIRST)),
        },
    )
    results = grade(archive, tmp_path / "out", roster=tmp_path / "roster.csv")
    rows = table(tmp_path / "out" / "upload" / "canvas.csv")
    assert [(row["Student"], row["ID"], row["SIS User ID"], row[column]) for row in rows] == [
        ("Points Possible", "", "", str(LESSON.points)),
        ("Absent, B", "12", "s2", "0"),
        ("Solved, A", "11", "s1", str(EARNED)),
    ]
    assert grades(tmp_path / "out")["ab", FIRST.id]["status"] == "missing"
    assert any("late" in todo.reason for todo in results.todo())


def test_moodle_with_and_without_its_worksheet(grade, tmp_path):
    archive = zipped(tmp_path / "m.zip", {f"A Solved_7_assignsubmission_file/{FILE}": both()})
    upload = tmp_path / "out" / "upload" / f"moodle-{LESSON.name}.csv"
    grade(archive, tmp_path / "out")
    assert [(r["Identifier"], r["Grade"]) for r in table(upload)] == [
        ("Participant 7", str(EARNED))
    ]

    header = "ID,Vollständiger Name,E-Mail-Adresse,Status,Bewertung,Bestwertung,Zuletzt geändert"
    rows = [
        f'Teilnehmer/in{number},{name},{number}@example.org,x,,"{10 * LESSON.points},00",-'
        for number, name in ((7, "A Solved"), (8, "B Absent"))
    ]
    write(tmp_path, {"sheet.csv": "\n".join([header, *rows])})
    grade(archive, tmp_path / "out", roster=tmp_path / "sheet.csv")
    assert upload.read_text().splitlines()[0] == header
    assert [(row["ID"], row["Bewertung"]) for row in table(upload)] == [
        ("Teilnehmer/in7", str(10 * EARNED)),
        ("Teilnehmer/in8", "0"),
    ]
