"""The ways to call `diagnose`, what it leaves behind, and how it reports."""

import copy
import enum
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from dp_lessons import diagnose, simulated_gpus
from dp_lessons.diagnosis import KINDS
from dp_lessons.lessons import all_lessons
from tests.diagnosis.building import Net, faults, notes, rows
from tests.diagnosis.sound import SOUND
from tests.tracing import forum

CALLS = 0


class Mode(enum.Enum):
    BUSY = 1


class Messy(nn.Module):
    """Changes everything that it can reach, and cannot be deep-copied."""

    total = 0

    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.lock = nn.Linear(3, 3), nn.BatchNorm1d(3), threading.Lock()
        self.fc.weight.fast = self.fc.weight * 2
        self.log, self.array, self.tally = {"seen": []}, np.zeros(2), torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x, extra):
        global CALLS
        CALLS += 1
        Messy.total += Mode.BUSY.value
        self.log["seen"].append(random.random() + np.random.rand())
        self.array += 1
        self.tally += torch.rand((), generator=self.generator)
        self.fc.bias.data.add_(1)
        self.new, extra["new"] = 1, 1
        print("noise")
        return nn.functional.dropout(self.norm(self.fc(x.mul_(2) + extra["y"])))


def test_everything_is_left_as_it_was(capsys):
    module, x, extra = Messy(), rows(), {"y": rows().requires_grad_()}
    with pytest.raises((TypeError, RuntimeError)):
        copy.deepcopy(module)
    module.fc.weight.grad = torch.ones(3, 3)
    pending = (module.fc.bias * module.fc.bias).sum()

    def identities():
        held = [*module.parameters(), *module.buffers(), *vars(module).values(), *extra.values()]
        return [*map(id, held), id(module.fc.weight.fast), id(module.fc.weight.grad)]

    def values():
        tensors = [x, module.tally, module.fc.weight.grad, *module.state_dict().values()]
        states = [torch.get_rng_state(), module.generator.get_state(), np.random.get_state()[1]]
        others = [CALLS, Messy.total, module.log, random.getstate(), np.random.get_state()[2]]
        return [value.tolist() for value in (*tensors, *states, module.array)], repr(others)

    before = identities(), values()
    assert not diagnose(module, (x, extra)).ok
    assert (identities(), values()) == before
    assert module.fc.bias.grad is None
    assert extra["y"].grad is None
    assert capsys.readouterr().out == ""
    pending.backward()  # refused if a weight had been written to


def test_gpu_tensors_and_generators_are_left_as_they_were():
    with simulated_gpus(2):
        module = nn.Sequential(nn.LSTMCell(3, 3)).to("cuda:1")
        state = torch.cuda.get_rng_state_all()
        assert diagnose(module, (rows().cuda(),)).ok
        assert diagnose(nn.Dropout(), (rows(),)).ok
        assert module[0].weight_ih.device == torch.device("cuda:1")
        assert torch.cuda.device_count() == 2
        torch.testing.assert_close(torch.cuda.get_rng_state_all(), state)


@pytest.mark.parametrize("home", ["builtins", "__main__", "<run_path>"])
def test_a_class_from_exec_or_a_notebook_is_restored_too(home):
    module = type("Renorm", (forum.BatchRenorm,), {"__module__": home})()
    lost = {path for _, path in faults(diagnose(module, forum.lost_buffers()[1]))}
    assert lost == {"running_mean", "running_std", "r_max", "d_max"}
    assert (module.training, module.r_max) == (True, 1.0)


def test_a_lazy_module_stays_lazy():
    module = nn.LazyLinear(2)
    diagnose(module, (rows(),))
    assert module.has_uninitialized_params()
    assert module(rows(2, 5)).shape == (2, 2)


def test_an_interrupt_leaves_the_module_as_it_was():
    def run(self, x):
        self.started = True
        raise KeyboardInterrupt

    module, assign = Net(run), nn.Module.__setattr__
    weight = module.fc.weight
    with pytest.raises(KeyboardInterrupt):
        diagnose(module, (rows(),))
    assert module.fc.weight is weight
    assert not hasattr(module, "started")
    assert nn.Module.__setattr__ is assign


def test_a_wrapped_module_brings_its_dim_and_its_count():
    with simulated_gpus(6):
        wrapped = nn.DataParallel(nn.GRU(3, 2).cuda(), device_ids=range(5), dim=1)
        diagnosis = diagnose(wrapped, (rows(2, 10, 3),))
        assert (diagnosis.ok, diagnosis.gpus) == (True, (2, 3, 4, 5))
        assert (wrapped.device_ids, wrapped.dim) == ([0, 1, 2, 3, 4], 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
def test_a_module_wrapped_without_gpus():
    module, args = forum.lost_buffers()
    wrapped = nn.DataParallel(module)
    assert ("lost-write", "r_max") in faults(diagnose(wrapped, args))
    assert wrapped.device_ids == []


def test_a_large_model_is_not_copied_four_times(monkeypatch):
    monkeypatch.setattr("dp_lessons.diagnosis.data_parallel.diagnose_module.LARGE_MODEL", 10)
    assert diagnose(nn.Linear(3, 3), (rows(),)).gpus == (2, 3)


def test_a_diagnosis_that_breaks_down_is_not_ok():
    class Unmovable(nn.ReLU):
        def cuda(self, device=None):
            raise OSError("no")

    (found,) = diagnose(Unmovable(), (rows(),)).findings
    assert (found.kind, found.code) == ("unexplained", 'raise OSError("no")')


def test_dim_as_a_keyword():
    assert diagnose(nn.GRU(3, 2), rows(2, 4, 3), dim=1).ok
    assert not diagnose(nn.GRU(3, 2), rows(2, 4, 3)).ok


def test_a_wrapper_whose_module_is_elsewhere():
    with simulated_gpus(2):
        diagnosis = diagnose(nn.DataParallel(nn.Linear(3, 2).to("cuda:1")), (rows(),))
    assert faults(diagnosis) == {("module-not-on-first-device", "weight")}


def test_a_subclass_that_scatters_weights_whole_is_sound():
    class KeepsWeights(nn.DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            x, weights = inputs
            shards, keywords = super().scatter((x,), kwargs, device_ids)
            return [(x, [w.to(x.device) for w in weights]) for (x,) in shards], keywords

    module, args = forum.split_args()
    with simulated_gpus(2):
        assert diagnose(KeepsWeights(module.cuda().requires_grad_(False)), args).ok


def test_wrapped_parts_of_a_bare_module():
    module, args = forum.lost_buffers()
    with simulated_gpus(2):
        sound = nn.Sequential(nn.DataParallel(nn.Conv2d(3, 3, 1)), nn.Softmax(0))
        assert diagnose(sound, args).ok
        faulty = nn.Sequential(nn.DataParallel(module))
        assert ("lost-write", "0.module.r_max") in faults(diagnose(faulty, args))


def test_replicas_that_wait_for_each_other():
    barrier = threading.Barrier(2, timeout=20)

    def run(self, x):
        if len(x) < 8:
            barrier.wait()
        return self.fc(x)

    assert diagnose(Net(run), (rows(),), gpus=2).ok


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_makes_no_difference(mode):
    module, x = Net(lambda self, x: self.fc(x), spare=nn.PReLU()), rows()
    with mode():
        assert faults(diagnose(module, (x,))) == {("unused-parameter", "spare.weight")}


@pytest.mark.parametrize(
    ("batch", "gpus", "severity"), [(1, None, "error"), (5, None, "note"), (5, 4, "error")]
)
def test_keywords_are_a_fault_only_on_gpus_that_were_asked_for(batch, gpus, severity):
    module = Net(lambda self, x, gain: self.fc(x) * gain)
    (found,) = diagnose(module, (rows(batch),), {"gain": 2}, gpus=gpus).findings
    assert (found.kind, found.path, found.severity) == ("short-batch", "gain", severity)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("batch norm, no history", "batch-statistics"),
        ("hand-written norms", "batch-statistics"),
        ("moving average", "first-shard-state"),
        ("cache for each device", "per-replica-entries"),
        ("unseeded noise", "random-output"),
        ("sum and count", "scalar-output"),
    ],
)
def test_an_expected_difference_is_a_note(name, kind):
    module, *args = SOUND[name]()
    assert notes(diagnose(module, args)) == {kind}


def test_an_output_computed_from_another_is_a_note():
    module = Net(lambda self, x: (self.fc(code := self.fc(x)), code))
    (found,) = diagnose(module, (rows(),)).findings
    assert (found.kind, found.path) == ("gradient-between-outputs", "output[1]")


def test_uneven_means_come_with_their_numbers():
    x = torch.tensor([0.0, 0, 0, 5, 5])
    (found,) = diagnose(Net(lambda self, x: x.mean()), (x,)).findings
    assert "is 2 on one device, but 0 and 5" in found.evidence
    assert "plain mean, 2.5, is biased" in found.evidence


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diagnose(nn.Linear, ()), "not the class Linear"),
        (lambda: diagnose(nn.ReLU(), {"input": rows()}), "args must be a tuple"),
        (lambda: diagnose(nn.ReLU(), rows(), rows()), "kwargs must be a dict"),
        (lambda: diagnose(nn.ReLU(), rows(), gpus=1), "from 2 to 8"),
        (lambda: diagnose(nn.ReLU(), rows(), dim=2), "no tensor argument has a dim 2"),
        (lambda: diagnose(nn.Linear(3, 2, device="meta"), rows()), "weight is on the meta device"),
    ],
)
def test_a_bad_request_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_reports_group_findings_and_escape_the_users_text():
    strays = {f"<b>{number}": torch.ones(3) for number in range(12)}
    module = Net(lambda self, x: sum(self.strays.values(), self.fc(x)), strays=strays)
    diagnosis = diagnose(module, (rows(),))
    assert len(diagnosis.findings) == 12
    text, html = str(diagnosis), diagnosis._repr_html_()
    assert text.count("Fix:") == html.count("Fix.") == 1
    assert "3 more" in text
    assert "&lt;b&gt;0" in html
    assert "<b>0" not in html


def test_every_kind_is_documented_and_has_a_real_lesson():
    pages = Path(__file__).parents[2].glob("docs/diagnose*.md")
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    lessons = {lesson.name for lesson in all_lessons()}
    for kind in KINDS.values():
        assert kind.lesson in lessons
        assert f"| `{kind.kind}` | {kind.severity} | {kind.title} | {kind.lesson[:2]} |" in manual


def test_an_operation_on_weights_alone_is_not_batch_statistics():
    module, *args = SOUND["standardised weights"]()
    assert diagnose(module, args).findings == []


def test_a_difference_that_only_the_plain_call_shows_is_not_ok():
    """The probes hold randomness still, which here takes away the branch with the fault."""

    def run(self, x):
        return self.fc(x) if torch.rand(99, device=x.device).min() > 0.5 else self.fc(x).sum(0)

    (found,) = diagnose(Net(run), (rows(),)).findings
    assert found.kind == "unexplained" and "In a plain call on 2 GPUs" in found.evidence


def test_ignored_findings_are_listed_and_hide_no_others():
    def run(self, x):
        self.count += 1
        return self.fc(x).mean()

    net, x = Net(run, count=0), (rows(),)
    assert not diagnose(net, x, ignore="scalar-output").ok
    assert not diagnose(net, x, ignore=["scalar-output", "lost-write:other"]).ok
    accepted = diagnose(net, x, ignore=["scalar-output", "lost-write:count"])
    assert accepted.ok and len(accepted.findings) == 2
    assert "no other fault found, 2 ignored" in str(accepted)
    with pytest.raises(ValueError, match="Nearest: scalar-output"):
        diagnose(net, x, ignore=["scalar-outputs"])


@pytest.mark.parametrize(("convert", "code"), [(torch.mean, "loss = "), (str, "return {")])
def test_a_finding_about_an_output_has_the_line_that_makes_it(convert, code):
    class Decorated(nn.Linear):
        @torch.enable_grad()
        def forward(self, x):
            loss = convert(super().forward(x))
            return {"loss": loss}

    assert diagnose(Decorated(3, 3), (rows(),)).findings[0].code.startswith(code)


def test_another_dim_is_advised_only_if_it_works():
    gru, x = nn.GRU(3, 4), rows(5, 8, 3)
    assert "dim=1" in diagnose(gru, (x,)).findings[0].fix
    mixed = Net(lambda self, x, shift: self.gru(self.fc(x) + shift)[0], gru=gru)
    (found,) = diagnose(mixed, (x, rows())).findings
    assert found.kind == "batch-axis" and "dim=1" not in found.fix
