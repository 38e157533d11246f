"""`dp-lessons diagnose`."""

import json
import sys

import pytest

from dp_lessons.cli import main

SOURCE = """
from dataclasses import dataclass
import torch
from torch import nn

@dataclass
class Config:
    width: "int" = 3

class Counting(nn.Linear):
    def forward(self, x):
        self.calls += 1
        return super().forward(x)

def broken():
    print("building")
    model = Counting(Config().width, 2).cuda()
    model.calls = 0
    return model, (torch.ones(4, 3),), {}

def time_first():
    return nn.GRU(3, 2), (torch.randn(2, 4, 3),)

def no_args():
    return nn.Linear(3, 2)

def crashes():
    raise SystemExit(1)

if __name__ == "__main__":
    raise RuntimeError("the script must not run")
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    path = tmp_path / "my model.py"
    path.write_text(SOURCE)
    return path


def test_a_fault_as_json(file, capsys):
    assert main(["diagnose", f"{file}:broken", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    (found,) = result["findings"]
    assert (result["format"], result["ok"], result["gpus"]) == (1, False, [2, 3, 4])
    assert (found["kind"], found["path"]) == ("lost-write", "calls")
    assert (found["file"], found["line"], found["code"]) == (str(file), 12, "self.calls += 1")


def test_a_sound_module_as_text(file, capsys):
    assert main(["diagnose", f"{file}:time_first", "--dim", "1", "--gpus", "2"]) == 0
    assert "no fault found (tried on 2 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("{file}", "expected FILE:FUNCTION"),
        ("{file}.missing:broken", "there is no file"),
        ("{file}:absent", "has no function absent"),
        ("{file}:no_args", "must return (module, args)"),
        ("{file}:crashes", "could not run"),
    ],
)
def test_nothing_to_run_is_status_2(file, capsys, target, message):
    assert main(["diagnose", target.format(file=file)]) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert captured.out == ""
