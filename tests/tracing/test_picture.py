"""The picture and the text form stay small, legible and complete."""

import io
from itertools import combinations

import matplotlib.style
import pytest
import torch
from matplotlib.text import Text
from PIL import Image
from torch import nn

from dp_lessons import simulated_gpus, trace
from tests.diagnosis.building import Net, rows
from tests.tracing import forum


def crowded():
    body = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(40)))
    for layer in body:
        nn.init.ones_(layer.bias)  # or the next layer's mean can be exactly 0, and never move
    extras = [rows(7 if number == 13 else 12) for number in range(19)]
    return Net(lambda self, x, *more: [self.body(x)] * 9, body=body), (rows(12), *extras)


def no_parameters():
    return nn.ReLU(), (rows(),)


def awkward_text():
    def run(self, x):
        raise ValueError(r"costs $\frac$ 5 $ " + "very " * 200)

    return Net(run, **{"long_name_" * 9: torch.ones(1)}), (rows(),)


def traced(build, gpus):
    with simulated_gpus(gpus):
        module, args = build()
        return trace(nn.DataParallel(module.cuda()), *args)


def texts(figure):
    return [artist for artist in figure.artists if isinstance(artist, Text)]


@pytest.mark.parametrize(
    ("build", "gpus"),
    [
        *((build, 2) for build in forum.FORUM),
        (forum.lost_buffers, 4),
        (forum.split_args, 8),
        (crowded, 4),
        (no_parameters, 1),
        (no_parameters, 2),
        (awkward_text, 3),
    ],
)
def test_no_text_overlaps_or_leaves_the_picture(build, gpus):
    figure = traced(build, gpus).figure()
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts(figure)]
    for words, box in boxes:
        assert figure.bbox.contains(*box.min), words
        assert figure.bbox.contains(*box.max), words
    for (first, one), (second, other) in combinations(boxes, 2):
        assert not one.padded(-1).overlaps(other.padded(-1)), (first, second)


def test_a_crowded_call_shows_the_fault_and_counts_the_rest():
    result = traced(crowded, 4)
    drawn = "\n".join(text.get_text() for text in texts(result.figure()))
    for form in (drawn, str(result)):
        for expected in ("more[13]", "15 more arguments", "120 buffers", "117 more writes"):
            assert expected in form
    assert len(str(result).splitlines()) < 50


def test_a_fault_is_not_shown_by_colour_alone():
    faulty, sound = traced(forum.lost_buffers, 2), traced(no_parameters, 2)
    assert sum(text.get_text() == "✘ lost" for text in texts(faulty.figure())) == 8
    assert str(faulty).count("!! lost") == 8
    assert not any("✘" in text.get_text() for text in texts(sound.figure()))


def test_the_image_is_small_opaque_and_the_same_in_any_theme():
    result = traced(forum.lost_buffers, 2)
    image, metadata = result._repr_png_()
    with matplotlib.style.context("dark_background"):
        assert result._repr_png_()[0] == image
    opened = Image.open(io.BytesIO(image))
    assert (opened.width, metadata["width"]) == (1600, 800)
    assert not opened.has_transparency_data
    assert len(image) < 80_000


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
def test_without_gpus_the_trace_says_that_nothing_was_spread_out():
    result = trace(nn.DataParallel(nn.Linear(3, 2)), rows())
    assert result.output.shape == (8, 2)
    assert "with no GPU, DataParallel just calls the module" in str(result)
    assert result._repr_png_()[0].startswith(b"\x89PNG")
