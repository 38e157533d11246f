from autograder.answers import right, wrong

ANSWERS = {
    "out-of-memory/balance": [
        wrong("a mean in each replica", "mean of means", {', reduction="none")': ")[None]"}),
        wrong("one GPU", "logits are gathered", {"(model))": "(model), [0])"}),
        right("sums", {'"none")': '"sum")[None]', ".mean()": ".sum() / len(y)"}),
    ],
    "out-of-memory/bytes": [
        wrong(
            "DDP halves it",
            "mispredicts after Adam's step, under DDP on 2 ranks",
            {'ranks": 20': 'ranks": 8'},
        ),
    ],
    "out-of-memory/load": [
        wrong("to its own GPU", "a second copy", {'"cpu"': '"cuda"'}),
        wrong("on rank 0", "not loaded", {"    model.load": "    dist.get_rank() or model.load"}),
        wrong("assigned", None, {'"cpu")': '"cpu"), assign=True'}),
        right("a function", {'"cpu"': "lambda storage, place: storage"}),
    ],
    "out-of-memory/optimizer": [
        wrong(
            "a share, and no more",
            "updates are not shared",
            {
                "model.parameters()": "list(model.parameters())"
                "[dist.get_rank() :: dist.get_world_size()]"
            },
            starter=True,
        ),
        wrong("SGD needs no state", None, {"optim.Adam": "optim.SGD"}, starter=True),
        right(
            "by hand",
            """
            class make_optimizer:
                def __init__(self, model):
                    self.zero_grad, self.weights = model.zero_grad, list(model.parameters())
                    own = self.weights[dist.get_rank() :: dist.get_world_size()]
                    self.adam = torch.optim.Adam(own, lr=0.01)

                def step(self):
                    self.adam.step()
                    for at, weight in enumerate(self.weights):
                        dist.broadcast(weight.data, at % dist.get_world_size())
            """,
        ),
    ],
    "out-of-memory/budget": [
        wrong("equal weights", "pieces weighted wrongly", {"len(x_piece) / len(x)": "1 / 8"}),
        wrong(
            "one backward",
            "keeps the activations",
            """
            def backward_in_pieces(model, x, y):
                F.mse_loss(torch.cat([model(piece) for piece in x.chunk(8)]), y).backward()
            """,
        ),
        right(
            "recomputed",
            """
            from torch.utils.checkpoint import checkpoint

            def backward_in_pieces(model, x, y):
                parts = [checkpoint(model, piece, use_reentrant=False) for piece in x.split(20)]
                F.mse_loss(torch.cat(parts), y).backward()
            """,
        ),
    ],
}
