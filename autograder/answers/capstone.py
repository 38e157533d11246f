from autograder.answers import right, wrong

WEIGHT = "ranks * (mine != -100).sum() / (labels != -100).sum()"

ANSWERS = {
    "capstone/triage": [wrong("ugly is wrong", None, {'"embed": False': '"embed": True'})],
    "capstone/repair": [
        wrong(
            "penalty left inside",
            "penalty is zero",
            {" + self.penalty()": "", '"sum")[None]': '"sum")[None] + self.penalty()'},
        ),
        wrong("counts in eval", "wrong state", {"if self.training:": "if True:"}),
        wrong("gain left alone", "gain is cut", {"gain.expand(len(x), 1, -1)": "gain"}),
        wrong(
            "mean of means",
            "mean of means",
            {', reduction="sum"': "", ".sum() / (labels != -100).sum()": ".mean()"},
        ),
        wrong(
            "count left inside",
            "wrong state",
            {"def fade": "def unused", "self.steps += 1": "pass"},
        ),
        wrong("one GPU", "avoids DataParallel", {"run(x, labels": "self(x, labels"}),
        right(
            "a buffer, a closure and the loss outside",
            """
            class Tagger(InheritedTagger):
                def __init__(self, width=16, warm_up=10):
                    super().__init__(width, warm_up)
                    del self.steps
                    self.register_buffer("steps", torch.tensor(0))

                def forward(self, x, gain):
                    return self.logits(x, gain().to(x.device))

                def loss(self, run, x, labels, gain):
                    return self.data_loss(run(x, lambda: gain), labels) + self.penalty()
            """,
        ),
    ],
    "capstone/match": [
        wrong(
            "parameters only",
            "parameters only",
            {"twin.state_dict()": "dict(twin.named_parameters())"},
        ),
        wrong("signed", None, {".abs()": ""}),
        wrong("no copies", "trains the model", {"copy.deepcopy(model)": "model"}),
        wrong("always zero", "avoids DataParallel", "training_gap = lambda model, batches: 0.0"),
        right(
            "side by side",
            """
            def training_gap(model, batches):
                a, b = copy.deepcopy(model), copy.deepcopy(model)
                optimizer = torch.optim.SGD([*a.parameters(), *b.parameters()], lr=0.1)
                for batch in batches:
                    optimizer.zero_grad()
                    (a.loss(a, *batch) + b.loss(nn.DataParallel(b), *batch)).backward()
                    optimizer.step()
                pairs = zip(a.state_dict().values(), b.state_dict().values())
                return torch.cat([(u - v).flatten() for u, v in pairs]).abs().max()
            """,
        ),
    ],
    "capstone/ddp": [
        wrong("equal weights", "ranks weighted wrongly", {WEIGHT: "1"}),
        wrong("averaged twice", "ranks weighted wrongly", {"ranks * (mine": "(mine"}),
        right(
            "counts by all_reduce",
            {
                f"weight = {WEIGHT}": "count = (mine >= 0).sum().cuda(); total = count.clone(); "
                "dist.all_reduce(total); weight = count * ranks / total"
            },
        ),
    ],
}
