from autograder.answers import right, wrong

REGISTER = 'self.register_buffer(f"fast{i}", weight, persistent=False)'

ANSWERS = {
    "tensor-vs-parameter/inspect": [
        wrong(
            "replica 0 is the original",
            "mispredicts replica 0's weight is a Parameter",
            {'Parameter": False': 'Parameter": True'},
        ),
    ],
    "tensor-vs-parameter/carry": [
        wrong(
            "new Parameters",
            "cuts the graph",
            {REGISTER: 'setattr(self, f"fast{i}", nn.Parameter(weight))'},
        ),
        wrong("detached", "cuts the graph", {", weight, p": ", weight.detach(), p"}),
        wrong(
            "plain attributes",
            "fast weights stay on GPU 0",
            {REGISTER: 'setattr(self, f"fast{i}", weight)'},
        ),
        wrong(
            "getattr with a default",
            "falls back to the slow weights",
            {
                "layer.weight.fast": 'getattr(layer.weight, "fast", layer.weight)',
                "layer.bias.fast": 'getattr(layer.bias, "fast", layer.bias)',
            },
            starter=True,
        ),
        wrong(
            "load_state_dict",
            "cuts the graph",
            """
            def run_fast(model, fast, x):
                model.load_state_dict(fast)
                return nn.DataParallel(model)(x)
            """,
        ),
        wrong(
            "functional_call on the wrapper",
            "functional_call on the wrapper",
            """
            def run_fast(model, fast, x):
                fast = {"module." + name: w for name, w in fast.items()}
                return functional_call(nn.DataParallel(model), fast, x)
            """,
        ),
        wrong(
            "one model for all",
            "fast weights stay on GPU 0",
            """
            def run_fast(model, fast, x):
                class Swaps(nn.Module):
                    def forward(self, x):
                        moved = {name: w.to(x.device) for name, w in fast.items()}
                        return functional_call(model, moved, x)

                return nn.DataParallel(Swaps())(x)
            """,
        ),
        wrong(
            "a keyword",
            "keyword on a short batch",
            {"(self, x: Tensor)": "(self, x, lend)", "fast))(x)": "fast))(x, lend=True)"},
        ),
        wrong("one GPU", "avoids DataParallel", "run_fast = functional_call"),
        right(
            "functional_call on a parent",
            """
            def run_fast(model, fast, x):
                fast = {"0.module." + name: w for name, w in fast.items()}
                return functional_call(nn.Sequential(nn.DataParallel(model)), fast, x)
            """,
        ),
        right(
            "an argument, and functional_call in the replica",
            """
            class Borrower(nn.Module):
                def __init__(self, model):
                    super().__init__()
                    self.model = model

                def forward(self, x, stacks):
                    return functional_call(self.model, {k: v[0] for k, v in stacks.items()}, x)

            def run_fast(model, fast, x):
                n = torch.cuda.device_count()
                stacks = {name: w.expand(n, *w.shape) for name, w in fast.items()}
                return nn.DataParallel(Borrower(model))(x, stacks)
            """,
        ),
        right(
            "buffers on the layers",
            {
                "layer.weight.fast, layer.bias.fast": "layer.fast_weight, layer.fast_bias",
                "parameter.fast = fast[name]": 'index, kind = name.split("."); '
                'model[int(index)].register_buffer("fast_" + kind, fast[name], persistent=False)',
            },
            starter=True,
        ),
    ],
    "tensor-vs-parameter/maml": [
        wrong("first order", "first order only", {", create_graph=True": ""}),
        wrong(
            "no adaptation", "falls back to the slow weights", {"(parent, fast,": "(parent, slow,"}
        ),
        wrong(
            "one GPU",
            "avoids DataParallel",
            {"values()))": "values()), create_graph=True)"},
            starter=True,
        ),
        wrong(
            "only the query pass",
            "avoids DataParallel",
            {"parent(support[0])": "model(support[0])"},
        ),
        right(
            "a closure over the weights",
            """
            class Borrower(nn.Module):
                def __init__(self, model):
                    super().__init__()
                    self.model = model

                def forward(self, x, fetch):
                    return functional_call(self.model, fetch(x.device), (x,))

            def maml_loss(model, support, query, inner_lr):
                def loss(weights, x, y):
                    fetch = lambda device: {k: w.to(device) for k, w in weights.items()}
                    return (nn.DataParallel(Borrower(model))(x, fetch) - y).square().mean()

                slow = dict(model.named_parameters())
                inner = loss(slow, *support)
                found = torch.autograd.grad(inner, [*slow.values()], create_graph=True)
                grads = dict(zip(slow, found))
                return loss({k: slow[k] - inner_lr * grads[k] for k in slow}, *query)
            """,
        ),
    ],
}
