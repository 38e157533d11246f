"""Works out what an expression refers to, through imports, aliases and `getattr`."""

import ast

EXERCISE = "<exercise>"  # stands for whatever `dp_lessons.exercise(...)` returns

_FINDS_AN_EXERCISE = ("dp_lessons.exercise", "dp_lessons.lessons.exercise")
IMPORTS = ("builtins.__import__", "importlib.import_module", "importlib.__import__")
_BUILTINS = ("__import__", "getattr", "setattr", "delattr", "vars", "type", "exec", "eval")


class Bindings:
    """It follows the code in the order in which it is written, and ignores scopes."""

    def __init__(self) -> None:
        self._dotted = {name: f"builtins.{name}" for name in (*_BUILTINS, "compile")}
        self._dotted["__builtins__"] = "builtins"
        self._texts: dict[str, str] = {}

    def bind(self, name: str, dotted: str | None = None, text: str | None = None) -> None:
        """From here on, `name` is this module or member, or this text, or neither."""
        for known, value in ((self._dotted, dotted), (self._texts, text)):
            if value is None:
                known.pop(name, None)
            else:
                known[name] = value

    def dotted(self, node: ast.AST) -> str | None:
        """A name such as "sys.modules", if the expression is a module or a member of one."""
        match node:
            case ast.Name(name):
                return self._dotted.get(name)
            case ast.Attribute(owner, name):
                return self._member(owner, name)
            case ast.Subscript(owner, key):
                return self._entry(owner, key)
            case ast.Call(ast.Attribute(owner, "get"), [key, *_]):
                return self._entry(owner, key)
            case ast.Call(function, [first, *rest]):
                return self._result(self.dotted(function), first, rest)
        return None

    def text(self, node: ast.AST) -> str | None:
        """The value of a string that is written out, even if in pieces or backwards."""
        match node:
            case ast.Constant(str(value)):
                return value
            case ast.Name(name):
                return self._texts.get(name)
            case ast.BinOp(left, ast.Add(), right):
                return self._joined("", [left, right])
            case ast.JoinedStr(parts):
                return self._joined("", parts)
            case ast.FormattedValue(value):
                return self.text(value)
            case ast.Call(
                ast.Attribute(ast.Constant(str(glue)), "join"), [ast.List(parts) | ast.Tuple(parts)]
            ):
                return self._joined(glue, parts)
            case ast.Subscript(value, ast.Slice(None, None, ast.UnaryOp(ast.USub()))):
                backwards = self.text(value)
                return backwards and backwards[::-1]
        return None

    def _joined(self, glue: str, parts: list[ast.expr]) -> str | None:
        texts = []
        for part in parts:
            if (text := self.text(part)) is None:
                return None
            texts.append(text)
        return glue.join(texts)[:200]  # names are short, and doubling a text must not go on

    def _member(self, owner: ast.AST, name: str | None) -> str | None:
        dotted = self.dotted(owner)
        return f"{dotted}.{name}" if dotted and name else None

    def _entry(self, owner: ast.AST, key: ast.AST) -> str | None:
        dotted, name = self.dotted(owner), self.text(key)
        if dotted == "sys.modules":
            return name
        if dotted and name and dotted.endswith(".__dict__"):
            return dotted.removesuffix("__dict__") + name
        return None

    def _result(self, function: str | None, first: ast.AST, rest: list[ast.expr]) -> str | None:
        if function in _FINDS_AN_EXERCISE:
            return EXERCISE
        if function in IMPORTS:
            return self.text(first)
        if function == "builtins.getattr" and rest:
            return self._member(first, self.text(rest[0]))
        if function == "builtins.vars":
            return self._member(first, "__dict__")
        if function == "builtins.type" and self.dotted(first) == EXERCISE:
            return self._member(first, "__class__")
        return None
