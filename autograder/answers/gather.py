from autograder.answers import right, wrong

MEAN = "(x, target).mean()"


def weighted(by: str) -> dict[str, str]:
    shards = f"torch.stack([s.sum() for s in ({by}).chunk(torch.cuda.device_count())])"
    return {MEAN: f"(x, target) @ ({shards} / ({by}).sum())"}


ANSWERS = {
    "gather/outputs": [wrong("sums are summed", "mispredicts x.sum(0)", {"(6,)": "(3,)"})],
    "gather/mean-loss": [
        wrong("by rows", "mean of means", weighted("target > -999"), starter=True),
        wrong("means by tokens", "NaN from an empty shard", weighted("target >= 0"), starter=True),
        wrong("padding counted", "counts padding", {"(target != -100).sum()": "target.numel()"}),
        wrong(
            "loss outside",
            "gathers the logits",
            "mean_loss = lambda m, x, y: F.cross_entropy(nn.DataParallel(m)(x).transpose(1, 2), y)",
        ),
        right("a loss for each token", {'"sum")[None]': '"none")'}),
        right(
            "sum and count",
            {
                '"sum")[None]': '"sum"), (target >= 0).sum()',
                "return nn.Data": "total, count = nn.Data",
                ".sum() / (target != -100).sum()": "; return total.sum() / count.sum()",
            },
        ),
    ],
    "gather/containers": [
        wrong("still on the CPU", "CPU output", {"(logits, label,": "(logits, label.cpu(),"}),
        wrong(
            "still a float", "gather cannot open it", {"confidence)": "confidence.mean().item())"}
        ),
        wrong("a mean for each shard", None, {"confidence)": "confidence.mean())"}),
        wrong(
            "a dict",
            "no named fields",
            {
                "Prediction(logits, label, confidence)": "dict(logits=logits, label=label, "
                "confidence=confidence)"
            },
        ),
        right(
            "a dict with attributes",
            {
                "(NamedTuple):": "(dict):\n    __getattr__ = dict.get",
                "Prediction(logits, label, confidence)": "Prediction(logits=logits, "
                "label=label, confidence=confidence)",
            },
        ),
    ],
    "gather/padding": [
        wrong("only the lengths", "pads to the shard", {", total_length=x.size(1)": ""}),
        wrong("only the padding", "lengths on the GPU", {"lengths.cpu()": "lengths"}),
        wrong("a fixed length", None, {"x.size(1)": "7"}),
        wrong(
            "no packing",
            "reads the padding",
            {"out, _ = self.gru(packed)": "return self.gru(x)[0]"},
        ),
        right(
            "padded by hand",
            {
                "lengths.cpu()": "lengths.tolist()",
                "return pad_packed": "y = pad_packed",
                ", total_length=x.size(1))[0]": ")[0]; return F.pad(y, (0, 0, 0, x.size(1) - "
                "y.size(1)))",
            },
        ),
    ],
    "gather/contrastive": [
        wrong(
            "a loss for each row",
            "negatives from one shard",
            {"device=a.device))": 'device=a.device), reduction="none")'},
            starter=True,
        ),
        wrong("one side on one GPU", "avoids DataParallel", {"wrapped(b)": "encoder(b)"}),
        wrong("one side detached", None, {"wrapped(b).T": "wrapped(b).detach().T"}),
        wrong("one GPU", "avoids DataParallel", {"nn.DataParallel(encoder)": "encoder"}),
        right(
            "one call for both",
            {
                "scores = wrapped(a) @ wrapped(b).T": "u, v = wrapped(torch.cat([a, "
                "b])).chunk(2); scores = u @ v.T"
            },
        ),
    ],
}
