from autograder.answers import right, wrong

EYE = "torch.eye(n_in, n_out)"
REGISTER = f'self.register_buffer("scaling", {EYE})'
WAVE = 'self.register_buffer("wave", torch.arange(width).sin(), persistent=False)'
ONES = "x.new_ones(steps, steps)"

ANSWERS = {
    "unmoved-attributes/what-moves": [
        wrong("gradients register", "mispredicts b", {'"b": "cpu"': '"b": "cuda"'}),
    ],
    "unmoved-attributes/register": [
        wrong("cuda in __init__", "pinned to one GPU", {REGISTER: f"self.scaling = {EYE}.cuda()"}),
        wrong(
            "Parameter",
            "constant is a Parameter",
            {REGISTER: f"self.scaling = nn.Parameter({EYE})"},
        ),
        wrong(
            "frozen Parameter",
            "constant is a Parameter",
            {REGISTER: f"self.scaling = nn.Parameter({EYE}, requires_grad=False)"},
        ),
        wrong("zeros", "all zeros", {"torch.eye": "torch.zeros"}),
        wrong(
            "moved in forward",
            "does not follow the module",
            {"@ self.scaling": "@ self.scaling.to(x.device)"},
            starter=True,
        ),
        wrong(
            "assigned first",
            "assigns before registering",
            {REGISTER: f"self.scaling = {EYE}; {REGISTER}"},
        ),
        right("nn.Buffer", {REGISTER: f"self.scaling = nn.Buffer({EYE})"}),
        right("not persistent", {EYE: f"{EYE}, persistent=False"}),
    ],
    "unmoved-attributes/old-checkpoints": [
        wrong(
            "loads leniently",
            "saves the table",
            {
                ", persistent=False": "",
                "    def forward": "    def load_state_dict(self, state):\n"
                "        return super().load_state_dict(state, strict=False)\n\n    def forward",
            },
        ),
        wrong("plain again", "left on the CPU", {WAVE: "self.wave = torch.arange(width).sin()"}),
        right("made in forward", {WAVE: "", "self.wave": "torch.arange(x.size(1)).to(x).sin()"}),
    ],
    "unmoved-attributes/made-in-forward": [
        wrong("cuda:0", "pinned to one GPU", {"x.device": '"cuda:0"'}),
        wrong("bare cuda", "needs a GPU", {", device=x.device)": ").cuda()"}),
        wrong("float32", "ignores the dtype", {ONES: "torch.ones(steps, steps, device=x.device)"}),
        wrong("only the mask", "left on the CPU", {", device=x.device": ""}),
        right(
            "to(x)", {ONES: "torch.ones(steps, steps).to(x)", ", device=x.device)": ").type_as(x)"}
        ),
        right("cumsum", {"mask @ x": "x.cumsum(1)"}),
    ],
    "unmoved-attributes/find-strays": [
        wrong("top level only", "misses strays", {"model.named_modules()": '[("", model)]'}),
        wrong(
            "no Parameters", "misses strays", {"isinstance(item, Tensor)": "type(item) is Tensor"}
        ),
        wrong(
            "once a tensor",
            None,
            {
                "if any(isinstance(item, Tensor) and id(item) not in registered for item in "
                "items):": "for _ in [i for i in items if torch.is_tensor(i) and id(i) not in "
                "registered]:"
            },
        ),
        right("an iterator", {"return strays": "yield from strays"}),
        wrong("no containers", "misses strays", {"isinstance(value, list | tuple)": "False"}),
        wrong(
            "by device", "misses strays", {"not in registered": "not in registered and item.is_cpu"}
        ),
        wrong(
            "registered too", "reports registered tensors", {" and id(item) not in registered": ""}
        ),
        right(
            "skips what every module has",
            """
            def holds_tensor(value):
                if isinstance(value, (list, tuple)):
                    return any(map(holds_tensor, value))
                if isinstance(value, dict):
                    return holds_tensor(list(value.values()))
                return torch.is_tensor(value)

            def find_strays(model):
                own = set(vars(nn.Module()))
                found = [k for k, v in vars(model).items() if k not in own and holds_tensor(v)]
                for name, child in model.named_children():
                    found += [name + "." + stray for stray in find_strays(child)]
                return found
            """,
        ),
    ],
}
