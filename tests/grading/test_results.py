"""Tables, upload files and pages."""

import re

import nbformat

from autograder.hidden import HIDDEN_CASES
from dp_lessons.sources import known_answers
from tests.grading.handins import (
    COURSE,
    FILE,
    FIRST,
    LESSON,
    OTHER,
    SECOND,
    Book,
    both,
    mark_by_hand,
    right,
    solving,
    table,
    worth,
    write,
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
    if args[0].shape[1] == 5:  # as in a hidden case
        print("SE" + "EN")
        raise ValueError("SE" + "EN")
    return plain(self, *args)
{FIRST.answer}.forward = forward"""
    out = tmp_path / "out"
    grade(write(tmp_path / "in", {f"ada/{FILE}": Book().answer(FIRST, source)}), out)
    page = (out / "feedback" / "ada.html").read_text()
    assert "visible checks pass" in page and "ValueError" in page
    assert re.search(r"cell \d+, line \d+, in forward: raise ValueError", page)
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


def test_comments_are_markdown_and_nothing_more(term):
    term.grade({"ada/w.ipynb": both()})
    comment = "- **good**\n- `x < y`\n\n<script>1</script> [a](javascript:1) ![b](https://e.org/b)"
    mark_by_hand(term.out, "ada", LESSON, FIRST, None, comment, extra_credit=1.5)
    page = (term.run("report").out / "feedback" / "ada.html").read_text()
    assert "<li><strong>good</strong></li>" in page and "<code>x &lt; y</code>" in page
    assert not any(text in page for text in ("<script", 'href="javascript', "<img"))
    assert page.lower().count("includes extra credit of 1.5") == 2


def test_the_report_leads_with_the_latest_lesson_and_has_a_column_for_each(term):
    term.grade({"ada/w.ipynb": solving(1, OTHER)}).grade({"ada/w.ipynb": both()})
    lead, students = (
        term.page().split("<h2>Needs a person")[0],
        term.page().split("<h2>Students")[1],
    )
    assert LESSON.title in lead and OTHER.title not in lead
    cells = re.findall(r'class="right">(?:<b>)?([\d.]+)<', students)
    assert list(map(int, cells)) == [EARNED + worth(1, OTHER), EARNED, worth(1, OTHER)]
