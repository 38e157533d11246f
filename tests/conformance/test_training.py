"""What training scripts use: optimizers, data loading, layers and mixed precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parametrizations, rnn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from tests.conformance.helpers import CPU, GPU0, GPU1, assert_same, ones, raises, torchscript

OPTIMIZERS = [
    *[(kind, {}) for kind in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW")],
    *[(kind, {}) for kind in ("ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")],
    *[(kind, {"fused": True}) for kind in ("Adam", "AdamW", "SGD")],
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("Adam", {"foreach": False, "amsgrad": True}),
    ("Adam", {"capturable": True}),
    ("LBFGS", {"max_iter": 2}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS, ids=str)
def test_optimizers_with_a_schedule_and_clipping(kind, options):
    def train(first, second, options):
        torch.manual_seed(0)
        a, b, x = nn.Linear(3, 3).to(first), nn.Linear(3, 1).to(second), torch.randn(4, 3)
        parameters = [*a.parameters(), *b.parameters()]
        optimizer = getattr(optim, kind)(parameters, lr=0.01, **options)
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)

        def closure():
            optimizer.zero_grad()
            loss = b(a(x.to(first)).to(second)).square().mean()
            loss.backward()
            assert nn.utils.clip_grad_norm_(parameters, 0.5).device == first
            return loss

        for _ in range(3):
            optimizer.step(closure)
            schedule.step()
        return parameters

    on_cpu = {name: value for name, value in options.items() if name != "capturable"}
    trained = train(GPU1, GPU1 if kind == "LBFGS" else GPU0, options)
    assert_same(trained, train(CPU, CPU, on_cpu), tol=1e-4)


@pytest.mark.parametrize("foreach", [None, False])
def test_an_optimizer_whose_state_was_left_behind(foreach):
    layer = nn.Linear(2, 2)
    optimizer = optim.Adam(layer.parameters(), foreach=foreach)
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    layer.cuda()
    with raises(RuntimeError, "on the same device"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 2])
def test_data_loader_pins_its_batches(workers):
    data = TensorDataset(torch.arange(6.0))
    batches = [x for (x,) in DataLoader(data, 2, True, num_workers=workers, pin_memory=True)]
    assert all(x.is_pinned() and x.device == CPU for x in batches)
    assert torch.cat([x.cuda(non_blocking=True) for x in batches]).sum() == 15


def test_a_forked_worker_cannot_use_the_gpu():
    class OnGpu(Dataset):
        def __getitem__(self, index):
            return torch.ones(1).cuda()

    torch.ones(1).cuda()
    loader = DataLoader(
        OnGpu(), sampler=[0], num_workers=1, multiprocessing_context="fork", timeout=60
    )
    with raises(RuntimeError, "Cannot re-initialize CUDA in forked subprocess"):
        list(loader)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_packed_sequences(kind):
    def run(layer, x):
        packed = rnn.pack_padded_sequence(x, torch.tensor([2, 4, 3]), enforce_sorted=False)
        output = layer(packed)[0]
        padded, lengths = rnn.pad_packed_sequence(output)
        assert output.batch_sizes.device == lengths.device == CPU
        assert output.sorted_indices.device == padded.device == x.device
        return padded, torch.autograd.grad(padded.square().sum(), [x, *layer.parameters()])

    layer, x = (
        kind(2, 3, num_layers=2, bidirectional=True),
        torch.randn(4, 3, 2, requires_grad=True),
    )
    assert_same(run(copy.deepcopy(layer).cuda(1), x.cuda(1)), run(layer, x), tol=1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_with_masks(training):
    def run(model, x):
        causal = nn.Transformer.generate_square_subsequent_mask(3, device=x.device)
        padding = torch.tensor([[False, False, True]] * 2, device=x.device)
        with torch.set_grad_enabled(training):
            return model(x, x, tgt_mask=causal, memory_key_padding_mask=padding)

    model = nn.Transformer(8, 2, 1, 1, 8, dropout=0, batch_first=True).train(training)
    x = torch.randn(2, 3, 8)
    result = run(copy.deepcopy(model).cuda(1), x.cuda(1))
    assert result.device == GPU1
    assert_same(result, run(model, x), tol=1e-4)


def test_sparse_gradients():
    table = nn.Embedding(5, 2, sparse=True).cuda(1)
    before = table.weight.detach().clone()
    for _ in range(2):
        table(torch.tensor([1, 3], device=1)).sum().backward()
    assert table.weight.grad.is_sparse and table.weight.grad.device == GPU1
    optim.SparseAdam(table.parameters()).step()
    assert (table.weight != before).any(1).tolist() == [False, True, False, True, False]


def test_lazy_modules():
    model = nn.Sequential(nn.LazyConv1d(2, 1), nn.LazyBatchNorm1d(), nn.LazyLinear(3)).cuda(1)
    assert model(ones(1, 2, 4, 5)).device == GPU1
    assert {tensor.device for tensor in model.state_dict().values()} == {GPU1}


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_parametrized_and_tied_weights_are_no_trouble(norm):
    model = nn.Sequential(norm(nn.Linear(2, 2)), nn.Linear(2, 2), nn.Linear(2, 2)).cuda().eval()
    model[2].weight, x = model[1].weight, torch.randn(4, 2).cuda()
    assert_same(nn.DataParallel(model)(x), model(x))


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_has_cudas_policies(low):
    layer, x = nn.Linear(4, 4).cuda(), ones(0, 2, 4)
    with torch.autocast("cuda", dtype=low):
        y = layer(x)
        lowered = [y, x @ x.T, y.relu(), F.conv1d(x, x[None]), torch.addcmul(y, y, y), y.mean()]
        widened = [y.softmax(1), y.sum(), y**2, 1 / y, F.layer_norm(y, (4,)), y + x, y.norm()]
        widened += [F.cross_entropy(y, x.argmax(1)), F.mse_loss(y, y), x.cpu() @ x.cpu().T]
        assert (x.double() @ x.double().T).dtype == torch.float64
        with raises(RuntimeError, "unsafe to autocast"):
            F.binary_cross_entropy(y.sigmoid(), y)
    assert [t.dtype for t in lowered] == [low] * len(lowered)
    assert [t.dtype for t in widened] == [torch.float32] * len(widened)
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_cpu_autocast_leaves_the_gpu_alone():
    x = ones(0, 2, 2)
    with torch.autocast("cpu"):
        assert ((x @ x).dtype, (x.cpu() @ x.cpu()).dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_a_step_that_overflows(fused):
    model = nn.DataParallel(nn.Linear(2, 1).cuda())
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    scaler, moved = torch.amp.GradScaler("cuda", init_scale=2.0**17), []
    for _ in range(2):
        before = model.module.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(ones(0, 4, 2)).float().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, model.module.weight))
    assert moved == [False, True] and scaler.get_scale() == 2.0**16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "compiled",
    [
        pytest.param(lambda m: torch.jit.script(m), id="script", marks=torchscript),
        pytest.param(lambda m: torch.jit.trace(m, ones(0, 2, 2)), id="trace", marks=torchscript),
        pytest.param(torch.compile, id="compile"),
    ],
)
def test_compiled_modules(compiled):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).cuda(), torch.randn(4, 2).cuda()
    result = compiled(model)(x)
    result.sum().backward()
    assert result.device == model[0].weight.grad.device == GPU0
    assert_same(result, model(x))
