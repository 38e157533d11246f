"""Constants that follow their module, and a search for those that do not."""

from torch import Tensor, nn


def find_strays(model: nn.Module) -> list[str]:
    """The dotted names of attributes that hold tensors which `model.to(...)` would leave behind.

    Looks one level into lists, tuples and dicts.
    """
    registered = {id(tensor) for tensor in [*model.parameters(), *model.buffers()]}
    strays = []
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, dict):
                value = list(value.values())
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, Tensor) and id(item) not in registered for item in items):
                strays.append(f"{path}.{name}" if path else name)
    return strays
