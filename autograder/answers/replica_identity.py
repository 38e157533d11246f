from autograder.answers import right, wrong

DTYPE = "self.linear.weight.dtype"
LINEAR = "self.linear = nn.Linear(width, 2)"
LIST = "nn.ModuleList(nn.Linear(width, width) for _ in range(depth))"
SHARDS = "[seen[gpu].to(x.device) for gpu in wrapped.device_ids if gpu in seen]"


def stored(value: str, call: str = "self.mode(x)") -> dict[str, str]:
    return {"self.mode = mode": f"self.mode = {value}", "getattr(self, self.mode)(x)": call}


ANSWERS = {
    "replica-identity/whose": [
        wrong(
            "lambdas are late",
            "mispredicts self.closure()",
            {'closure()": "original"': 'closure()": "replica"'},
        ),
    ],
    "replica-identity/parameters": [
        wrong(
            "remembered",
            "stale dtype",
            {DTYPE: "self.dtype", LINEAR: f"{LINEAR}; self.dtype = {DTYPE}"},
        ),
        wrong("a default", "stale dtype", {DTYPE: "next(self.parameters(), torch.ones(1)).dtype"}),
        wrong(
            "the layer's parameters",
            "asks parameters()",
            {DTYPE: "next(self.linear.parameters()).dtype"},
        ),
        right("divided first", {f"pixels.to({DTYPE}) / 255": f"(pixels / 255).to({DTYPE})"}),
        right(
            "a buffer",
            {DTYPE: "self.one", LINEAR: f'{LINEAR}; self.register_buffer("one", torch.ones(()))'},
        ),
    ],
    "replica-identity/bound-method": [
        wrong("a lambda", "reaches the original", stored("lambda x: getattr(self, mode)(x)")),
        wrong(
            "rows sent to GPU 0",
            "reaches the original",
            stored("getattr(self, mode)", "self.mode(x.cuda(0)).to(x.device)"),
        ),
        wrong("one mode", None, stored('"add"', "self.add(x)")),
        right("a plain function", stored("getattr(Mixer, mode)", "self.mode(self, x)")),
        right("a branch", stored("mode", 'self.add(x) if self.mode == "add" else self.gate(x)')),
    ],
    "replica-identity/plain-list": [
        wrong(
            "each on the GPU",
            "layers not registered",
            {LIST: "[nn.Linear(width, width).cuda() for _ in range(depth)]"},
        ),
        wrong(
            "moved in forward",
            "layers not registered",
            {"layer(x)": "layer.to(x.device)(x)"},
            starter=True,
        ),
        wrong(
            "registered beside the list",
            "reaches the original",
            {LIST: f"list({LIST}); self.also = nn.ModuleList(self.layers)"},
        ),
        right(
            "Sequential", {LIST: "nn.Sequential(*[nn.Linear(width, width) for _ in range(depth)])"}
        ),
    ],
    "replica-identity/hooks": [
        wrong(
            "in order of arrival",
            "order of arrival",
            {SHARDS: "[t.to(x.device) for t in seen.values()]"},
        ),
        wrong("by GPU number", None, {"wrapped.device_ids": "sorted(seen)"}),
        wrong("not moved", "shards on different GPUs", {".to(x.device)": ""}),
        wrong("detached", "cuts the graph", {"] = output": "] = output.detach()"}),
        wrong("never removed", "hook left behind", {"with layer.register": "if layer.register"}),
        wrong(
            "unwrapped", "avoids DataParallel", {"        wrapped(x)": "        wrapped.module(x)"}
        ),
        right(
            "a list, sorted and gathered",
            """
            def features_of(wrapped, layer, x):
                outputs = []
                handle = layer.register_forward_hook(lambda m, a, out: outputs.append(out))
                wrapped(x)
                handle.remove()
                place = lambda t: wrapped.device_ids.index(t.device.index)
                return nn.parallel.gather(sorted(outputs, key=place), 0)
            """,
        ),
    ],
}
