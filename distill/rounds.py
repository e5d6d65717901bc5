"""One round of distillation: train a student, then fit and certify a plan that may use it.

The router must learn how far to trust the student on requests that it has not seen. So each
training row is answered by a student trained without that row's conversation, and only the
calibration rows by the student that will serve.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tierwise.distill.lessons import Lesson, lessons_in
from tierwise.distill.student import LinearStudent, dump_student, load_student
from tierwise.distill.training import FEWEST_LESSONS, train_student
from tierwise.policies.answer import Answer
from tierwise.policies.checks import inspect
from tierwise.policies.config import Config
from tierwise.policies.extraction import comparable
from tierwise.policies.graders import row_grader, score
from tierwise.policies.plans import Student
from tierwise.policies.progress import Progress
from tierwise.policies.replay import Example
from tierwise.policies.rows import FAILURE, FEEDBACK, Outcome
from tierwise.routers.certificate import Fit
from tierwise.routers.fitting import fit
from tierwise.routers.table import FOLDS, fold_of

_TRAINING_SHARE = 0.6  # of a round's time


def fit_with_student(
    config: Config,
    task_name: str,
    examples: Sequence[Example],
    *,
    progress: Progress | None = None,
) -> tuple[Fit, bytes | None]:
    """The fit, and the student that it was certified with, if the task can have one."""
    report = progress or (lambda stage, done: None)
    # What an earlier student said is no evidence about this one.
    examples = [_without_student(example) for example in examples]
    if not any(tier.student for example in examples for tier in example.case.tiers):
        return fit(config, task_name, examples, progress=progress), None
    report("training the student", 0.0)
    lessons = lessons_in(examples)
    if not (classifiers := train_student(lessons)):
        result = fit(config, task_name, examples, progress=progress)
        verdict = f"{result.summary.verdict} {_why_no_student(lessons)}"
        return replace(result, summary=replace(result.summary, verdict=verdict)), None
    model = dump_student(classifiers)
    final = load_student(model)
    answered = [e if e.trains else answered_by(final, e) for e in examples]
    for fold in range(FOLDS):
        report("training the student", _TRAINING_SHARE * (fold + 1) / (FOLDS + 1))
        student = LinearStudent(train_student([x for x in lessons if fold_of(x.example) != fold]))
        for index, example in enumerate(examples):
            if example.trains and fold_of(example) == fold:
                answered[index] = answered_by(student, example)

    def report_fit(stage: str, done: float) -> None:
        report(stage, _TRAINING_SHARE + (1 - _TRAINING_SHARE) * done)

    return fit(config, task_name, answered, progress=report_fit), model


def answered_by(student: Student, example: Example) -> Example:
    """The example with this student's graded answer, wherever the student may take it."""
    names = [tier.name for tier in example.case.tiers if tier.student]
    # A failure teaches, but was chosen for being hard: it would understate the student.
    if not names or example.row.source in (FAILURE, FEEDBACK):
        return example
    answer = student.answer(example.case)
    graded = _grade(example, answer)
    outcomes = example.row.outcomes | dict.fromkeys(names, Outcome.of(answer, score=graded))
    return replace(
        example,
        row=replace(example.row, outcomes=outcomes),
        answers=example.answers | dict.fromkeys(names, answer),
        scores=example.scores | dict.fromkeys(names, graded),
    )


def _grade(example: Example, answer: Answer) -> float:
    """By the task's grader. What only a judge could vouch for scores 0, which errs on safety."""
    case, reference = example.case, example.row.reference
    inspection = inspect(case, answer)
    if inspection.fault:
        return 0.0
    kind = row_grader(case, reference)
    top, top_score = example.answers.get(case.top.name), example.scores.get(case.top.name)
    if top is not None and top_score is not None and kind != "python":
        # The same answer earns the same score, whoever gave the scores.
        if comparable(answer.text) == comparable(top.text) and not top.tool_calls:
            return top_score
        if kind != "judge" and inspection.value == inspect(case, top).value:
            return top_score
    return score(kind or "", case, answer, top, reference) or 0.0


def _without_student(example: Example) -> Example:
    students = {tier.name for tier in example.config.tiers if tier.student}
    if students.isdisjoint(example.answers):
        return example
    return replace(
        example,
        answers={name: a for name, a in example.answers.items() if name not in students},
        scores={name: s for name, s in example.scores.items() if name not in students},
    )


def _why_no_student(lessons: Sequence[Lesson]) -> str:
    if len(lessons) < FEWEST_LESSONS:
        return (
            f"No student was trained: {len(lessons)} training rows have an answer from a tier that "
            f"may teach, and {FEWEST_LESSONS} are needed."
        )
    return (
        "No student was trained: under no one system prompt do the answers repeat enough to form "
        "a closed set."
    )
