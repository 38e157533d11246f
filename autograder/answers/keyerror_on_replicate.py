from autograder.answers import right, wrong

METHOD = "    def trainable_parameters"
THAW = "            backbone.requires_grad_(True)\n"


def overriding(method: str) -> dict[str, str]:
    return {METHOD: f"    {method}\n\n{METHOD}"}


ANSWERS = {
    "keyerror-on-replicate/when": [
        wrong(
            "one row is safe",
            "mispredicts frozen, 2 GPUs, a batch of 1 row",
            {'"KeyError"': '"runs"'},
        ),
    ],
    "keyerror-on-replicate/contract": [
        wrong(
            "the thread's fix",
            "breaks parameters(recurse=False)",
            {"only_trainable: bool = True": "only_trainable: bool = False"},
            starter=True,
        ),
        wrong(
            "filter in named_parameters",
            "still hides parameters",
            overriding(
                "def named_parameters(self, *a, **k): "
                "return (i for i in super().named_parameters(*a, **k) if i[1].requires_grad)"
            ),
        ),
        wrong("unfrozen", "unfreezes", {".requires_grad_(not frozen)": ""}, starter=True),
        wrong(
            "a fixed list",
            None,
            {
                "(p for p in self.parameters() if p.requires_grad)": "[self.gain, "
                "*self.head.parameters()]"
            },
        ),
        right(
            "an opt-in keyword",
            overriding(
                "def parameters(self, recurse=True, only_trainable=False): "
                "return (p for p in super().parameters(recurse) if p.requires_grad >= "
                "only_trainable)"
            ),
        ),
    ],
    "keyerror-on-replicate/freeze": [
        wrong(
            "a second optimizer",
            "new optimizer",
            {
                THAW: THAW + "            optimizer = torch.optim.SGD("
                "wrapped.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)\n"
            },
            starter=True,
        ),
        wrong(
            "an attribute",
            "backbone is never frozen",
            {"requires_grad_(step >=": "requires_grad = (step >="},
        ),
        wrong(
            "head only",
            "backbone never trains",
            {"wrapped.parameters()": "wrapped.module.head.parameters()"},
        ),
        wrong("a step late", "thaws late", {"step >= ": "step > "}),
        wrong("unwrapped", "avoids DataParallel", {"wrapped(x)": "wrapped.module(x)"}),
        right(
            "add_param_group",
            {
                THAW: THAW
                + '            optimizer.add_param_group({"params": backbone.parameters()})\n'
            },
            starter=True,
        ),
    ],
}
