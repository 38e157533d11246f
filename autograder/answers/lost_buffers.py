from autograder.answers import right, wrong

MEAN = "self.running_mean.lerp_(mean.detach(), self.momentum)"
STD = "self.running_std.lerp_(std.detach(), self.momentum)"


def updates(template: str) -> dict[str, str]:
    return {
        MEAN: template.format(buffer="self.running_mean", new="mean.detach()"),
        STD: template.format(buffer="self.running_std", new="std.detach()"),
    }


ANSWERS = {
    "lost-buffers/survivors": [
        wrong(
            "an int is like a tensor",
            "mispredicts self.count += 1",
            {'1": False,  # an': '1": True,  # an'},
        ),
    ],
    "lost-buffers/in-place": [
        wrong("lerp", "update is lost", updates("{buffer} = {buffer}.lerp({new}, self.momentum)")),
        wrong("lerp unused", "update is lost", updates("{buffer}.lerp({new}, self.momentum)")),
        wrong("undetached", "update is not detached", {".detach()": ""}),
        wrong("only the mean", "update is lost", {STD: "pass"}),
        wrong("fixed momentum", None, {", self.momentum)": ", 0.1)"}),
        wrong(
            "updates in eval",
            "updates in eval mode",
            {"training:\n": "training:\n            self.running_mean.lerp_(x.mean(0), 0.1)\n"},
        ),
        right("+=", updates("{buffer} += self.momentum * ({new} - {buffer})")),
        right("copy_", updates("{buffer}.copy_({buffer}.lerp({new}, self.momentum))")),
        right(".data =", updates("{buffer}.data = {buffer}.lerp({new}, self.momentum)")),
    ],
    "lost-buffers/schedule": [
        wrong("per row", "advances by shard size", {"add_(self.rate)": "add_(self.rate * len(x))"}),
        wrong("floats per step", "update is lost", {" * len(x)": ""}, starter=True),
        wrong("no ceiling", None, {".clamp_(max=5.0)": ""}),
        wrong("not saved", "schedule is not saved", {".0))": ".0), persistent=False)"}),
        wrong(
            "advances in eval",
            "updates in eval mode",
            {"else:\n": "else:\n            self.d_max.add_(self.rate)\n"},
        ),
        right(
            "properties of a step counter",
            {
                'self.register_buffer("r_max", torch.tensor(1.0))': "",
                '"d_max", torch.tensor(0.0)': '"steps", torch.tensor(0)',
                "self.r_max.add_(self.rate).clamp_(max=3.0)": "self.steps += 1",
                "self.d_max.add_(self.rate).clamp_(max=5.0)": "",
                "    r_max: Tensor": "    r_max = property(lambda s: min(1 + s.rate * "
                "int(s.steps), 3))",
                "    d_max: Tensor": "    d_max = property(lambda s: min(s.rate * "
                "int(s.steps), 5))",
            },
        ),
    ],
    "lost-buffers/whole-batch": [
        wrong(
            "averaged variances", "averages the shards' spreads", {" + (means - mean).square()": ""}
        ),
        wrong(
            "averaged standard deviations",
            "averages the shards' spreads",
            {"(var + 1e-5).sqrt(), self.m": "share @ (variances + 1e-5).sqrt(), self.m"},
        ),
        wrong("a plain count", "summary cannot be gathered", {"x.new_tensor([len(x)])": "len(x)"}),
        wrong("no epsilon", None, {"(var + 1e-5).sqrt(), self.m": "var.sqrt(), self.m"}),
        wrong("unweighted", "unweighted mean of shards", {"[len(x)]": "[1]"}),
        wrong("undetached", "update is not detached", {"    @torch.no_grad()\n": ""}),
        wrong("updates in eval", "updates in eval mode", {"if not self.training:": "if False:"}),
        wrong(
            "every row",
            "gathers rows",
            {"(x.new_tensor([len(x)]), mean[None], var[None])": "(x.new_ones(len(x)), x, 0 * x)"},
        ),
        right(
            "sums of powers",
            {
                "mean[None], var[None])": "x.sum(0)[None], x.square().sum(0)[None])",
                "share @ means": "means.sum(0) / counts.sum()",
                "share @ (variances + (means - mean).square())": "variances.sum(0) / "
                "counts.sum() - mean**2",
            },
        ),
    ],
}
