"""The imaging lessons are right on every device, and so are the versions that they are timed against."""

import lessons
import lessons_in_torch
import pytest
import torch

import schedconv as sc


@pytest.fixture(params=lessons.LESSONS)
def loaded(request, monkeypatch):
    monkeypatch.syspath_prepend(lessons.EXAMPLES)
    return next(lessons.loaded([request.param], 45, 70))


def test_pytorchs_version_gives_the_lessons_result(loaded):
    lesson, image = loaded
    got = getattr(lessons_in_torch, lesson.result.name)(lesson, "cpu")(torch.from_numpy(image)).numpy()
    lessons.check(got, sc.reference(lesson.result, image=image))


@pytest.mark.parametrize("device", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gpus_schedule_gives_the_independent_result(loaded, device):
    lesson, image = loaded
    got = sc.compile(lesson.result, device=device)(image=image)
    lessons.check(got, lesson.independent(image).astype(got.dtype))
