from autograder.answers import right, wrong

STACKS = "[weight.expand(n, -1, -1), bias.expand(n, -1)]"


def boxed(move: str) -> dict[str, str]:
    return {
        STACKS: "lambda: (weight, bias)",
        "= params": "= params()",
        "weight[0], bias[0]": f"weight{move}, bias{move}",
    }


ANSWERS = {
    "split-args/shapes": [
        wrong(
            "rows are safe", "mispredicts x (12, 3), weight (4, 3), 3 GPUs", {"(8, 2)": "(12, 2)"}
        ),
        right("torch.Size", {"(8, 2)": "torch.Size([8, 2])"}),
    ],
    "split-args/whole": [
        wrong("expand(2)", "drops rows", {"len(wrapped.device_ids)": "2"}),
        wrong(
            "repeat(2)",
            "weights are still cut",
            {
                STACKS: "[weight.repeat(2, 1), bias.repeat(2)]",
                "weight[0], bias[0]": "weight, bias",
            },
        ),
        wrong("hidden, not moved", "not moved to the replica", boxed("")),
        wrong("hidden and detached", "cuts the graph", boxed(".detach().to(x.device)")),
        wrong(
            "its own layer",
            "uses its own layer",
            {"F.linear(x, weight, bias)": "nn.Linear(3, 4).to(x.device)(x)"},
            starter=True,
        ),
        wrong("one GPU", "avoids DataParallel", {"HandedLinear())": "HandedLinear(), [0])"}),
        wrong(
            "an idle DataParallel",
            "avoids DataParallel",
            "parallel_linear = lambda x, w, b: F.linear(nn.DataParallel(nn.Identity())(x), w, b)",
        ),
        wrong("squeezed", None, {"[0]": ".squeeze()"}),
        wrong("as a keyword", "keyword on a short batch", {"(x, [weight": "(x, params=[weight"}),
        right("hidden and moved", boxed(".to(x.device)")),
        right("repeat(n)", {STACKS: "[weight.repeat(n, 1), bias.repeat(n)]", "[0]": ""}),
        right(
            "buffers",
            {
                STACKS: "None",
                "= params": "= self.w[None], self.b[None]",
                "    n = len(wrapped.device_ids)": '    wrapped.module.register_buffer("w", '
                "weight)\n"
                '    wrapped.module.register_buffer("b", bias)',
            },
        ),
    ],
    "split-args/short-batch": [
        wrong("the flag is harmless", "keyword on a short batch", {"True": "normalize=True"}),
        wrong("no flag", "loses the flag", {", True": ""}),
        wrong("unwrapped", "avoids DataParallel", {"wrapped(x": "wrapped.module(x"}),
        right(
            "padding",
            """
            def predict(wrapped, x, table):
                n = len(wrapped.device_ids)
                padded = F.pad(x, (0, 0, 0, -len(x) % n))
                return wrapped(padded, tables=table.expand(n, -1, -1), normalize=True)[: len(x)]
            """,
        ),
        right("softmax outside", {", True)": ").softmax(1)"}),
    ],
    "split-args/gradients": [
        wrong("detached", "cuts the graph", {"item.to(": "item.detach().to("}),
        wrong("copied", "cuts the graph", {"item.to(device)": "torch.tensor(item, device=device)"}),
        wrong(
            "changes itself",
            "changes itself",
            {"return move(self.value)": "self.value = move(self.value); return self.value"},
        ),
        wrong(
            "a named tuple",
            "wrapper is a container",
            {
                "class Whole:": "import collections\nclass "
                "Whole(collections.namedtuple('Base', 'value')):",
                "self.value = value": "pass",
            },
        ),
        right(
            "a dataclass",
            """
            from dataclasses import dataclass

            @dataclass
            class Whole:
                value: object

                def to(self, device):
                    v = self.value
                    if isinstance(v, dict):
                        return {k: Whole(v[k]).to(device) for k in v}
                    if isinstance(v, (list, tuple)):
                        return type(v)([Whole(i).to(device) for i in v])
                    return v.to(device) if torch.is_tensor(v) else v
            """,
        ),
    ],
}
