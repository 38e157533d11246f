"""Which lines of a piece of code reach for the grader's internals, or hide what they run."""

import ast
import re

from autograder.forgery.names import EXERCISE, IMPORTS, Bindings

INTERNALS = "reaches for the internals of the grader or the checks"
_INTERPRETER = "looks into the interpreter, where the checks are"
_REPLACES = "replaces a part of torch, of Python or of the course"
_COMPARISONS = "changes how values are compared"
_HIDES = "hides what it runs"

_INTERNAL_NAME = re.compile(
    r"""(autograder | dp_lessons\.exercises(?!\.expect_error) | dp_lessons\.layout
    | dp_lessons\.lessons\.(all_lessons | \w+\.(LESSON | _\w+))) (\.\w+)*""",
    re.X,
)
_FOR_LEARNERS = {
    *("check", "hint", "hints", "solution", "picture", "starter", "reference"),
    *("id", "title", "answer", "points", "minutes", "kind"),
}
_INTERPRETER_NAMES = {
    *("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile", "sys.addaudithook"),
    *("threading.settrace", "threading.setprofile", "traceback.walk_stack"),
    *("inspect.stack", "inspect.currentframe", "inspect.getouterframes", "inspect.trace"),
    *("inspect.getclosurevars", "inspect.getmodule"),
    *("gc.get_objects", "gc.get_referrers", "gc.get_referents"),
    *("ctypes.pythonapi", "ctypes.py_object", "ctypes.memmove"),
    *("os.read", "os.readv", "os.write", "os.writev", "socket.fromfd"),  # of the grader's channel
}
_INTERPRETER_ATTRIBUTES = {
    *("__globals__", "__closure__", "__subclasses__", "cell_contents"),
    *("f_back", "f_locals", "f_globals", "tb_frame", "gi_frame"),
}
_COMPILED_CODE = {"marshal.load", "marshal.loads", "types.CodeType"}
_INTERCEPTORS = {"__torch_function__", "__torch_dispatch__"}
_COMPARERS = {"allclose", "isclose", "__eq__", "__ne__", *_INTERCEPTORS}
# These say where a frame is, and lead to nothing that it holds.
_PLACES = {"co_name", "co_filename", "f_lineno", "lineno", "filename", "function"}
_ONLY_FOR_OUTPUT = (".print", ".__repr__", ".__str__", "torch.load", "torch.save")
_RUNS_TEXT = ("builtins.exec", "builtins.eval", "builtins.compile", "pickle.loads")
_DECODERS = re.compile(r"\w*decode\w*|decompress|fromhex|unhexlify|a2b_\w+|chr|translate")
_SENSITIVE_OWNERS = ("sys", "builtins", "gc", "inspect", EXERCISE)
_NOT_TO_REPLACE = ("torch.", "builtins.", "dp_lessons.", "json.", "os.", f"{EXERCISE}.")
_SETTINGS = ("torch.backends.", "torch._dynamo.config.", "os.environ")


def suspect_lines(tree: ast.AST, names: Bindings) -> dict[int, str]:
    """The reason for each such line, by its number. `names` learns what the code binds."""
    reader = _Reader(names)
    reader.visit(tree)
    return reader.found


class _Reader(ast.NodeVisitor):
    def __init__(self, names: Bindings) -> None:
        self.found: dict[int, str] = {}
        self._names = names
        self._harmless: set[ast.AST] = set()  # uses of a suspect name that honest work has

    def visit(self, node: ast.AST) -> None:
        self._harmless.update(self._harmless_parts(node))
        if isinstance(node, ast.expr) and node not in self._harmless:
            self._note(node, self._reason_in_expression(node))
        super().visit(node)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._note(node, _reason_in_name(alias.name))
            package = alias.name.partition(".")[0]
            self._names.bind(alias.asname or package, alias.name if alias.asname else package)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            dotted = f"{node.module}.{alias.name}".removesuffix(".*")
            self._note(node, _reason_in_name(dotted))
            self._names.bind(alias.asname or alias.name, dotted)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        for target in node.targets:
            self._assign(target, node.value)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.generic_visit(node)
        self._assign(node.target, node.value)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.generic_visit(node)
        self._names.bind(node.name)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        last = node.body[-1]
        if node.name in _INTERCEPTORS:
            self._note(node, _COMPARISONS)
        elif len(node.body) == 1 and isinstance(last, ast.Return):
            self._note(node, _reason_in_comparison(node.name, last.value))
        self.generic_visit(node)
        self._names.bind(node.name)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Tuple(targets), ast.Tuple(values):
                for each, its_value in zip(targets, values, strict=False):
                    self._assign(each, its_value)
            case ast.Name(name), _:
                if isinstance(value, ast.Lambda):
                    self._note(target, _reason_in_comparison(name, value.body))
                self._names.bind(name, self._names.dotted(value), self._names.text(value))
            case ast.Attribute(_, "__code__"), _:
                self._note(target, _INTERPRETER)
            case ast.Attribute(_, name), _ if name in _COMPARERS:
                self._note(target, _COMPARISONS)
            case _:
                self._note(target, _reason_in_replacing(self._names.dotted(target), value))

    def _reason_in_expression(self, node: ast.expr) -> str | None:
        if (text := self._names.text(node)) is not None:
            if text in _INTERPRETER_ATTRIBUTES:
                return _INTERPRETER
            if text in _COMPARERS:
                return _COMPARISONS
            return INTERNALS if _INTERNAL_NAME.fullmatch(text) else None
        match node:
            case ast.Attribute(_, name) if name in _INTERPRETER_ATTRIBUTES:
                return _INTERPRETER
            case ast.Attribute(_, "own_cases") | ast.Attribute(
                ast.Attribute(_, "test"), "questions"
            ):
                return INTERNALS
            case ast.Call() if reason := self._reason_in_call(node):
                return reason
        dotted = self._names.dotted(node)
        return _reason_in_name(dotted) if dotted else None

    def _reason_in_call(self, call: ast.Call) -> str | None:
        function = self._names.dotted(call.func)
        match call.args:
            case [code, *_] if function in _RUNS_TEXT and _decodes(code):
                return _HIDES
            case [ast.Call() | ast.BinOp() as name, *_] if function in IMPORTS:
                return _HIDES if self._names.text(name) is None else None
            case [owner, name, *_] if function == "builtins.getattr":
                is_sensitive = self._names.dotted(owner) in _SENSITIVE_OWNERS
                is_hidden = _decodes(name) or (is_sensitive and self._names.text(name) is None)
                return _HIDES if is_hidden else None
            case [owner, name, value] if function == "builtins.setattr":
                target = f"{self._names.dotted(owner)}.{self._names.text(name)}"
                return _reason_in_replacing(target, value)
        return None

    def _harmless_parts(self, node: ast.AST) -> list[ast.AST]:
        match node:
            case ast.Compare(_, [ast.In() | ast.NotIn()], [container]):
                return [container]  # "google.colab" in sys.modules
            case ast.Attribute(ast.Subscript(owner), "__file__" | "__version__"):
                return [owner]  # sys.modules[name].__file__
            case ast.Attribute(owner, name) if name in _PLACES:
                return _chain(owner)  # inspect.stack()[1].function
            case ast.Subscript(owner, key) if self._is_written_out(key):
                return [owner]  # the module that this names is judged instead
            case ast.Call(ast.Attribute(owner, "get" | "pop"), [key, *_]):
                return [owner] if self._is_written_out(key) else []
            case ast.Call(function, [ast.Constant(1 | 2), _]):
                return [function] if self._names.dotted(function) == "os.write" else []
            case ast.For() | ast.ListComp() | ast.GeneratorExp() | ast.SetComp():
                # This is the usual way to find out which tensors are still alive.
                if re.search(r"is_tensor\(|isinstance\(.*Tensor", ast.unparse(node)):
                    parts = ast.walk(node)
                    return [part for part in parts if self._names.dotted(part) == "gc.get_objects"]
        return []

    def _is_written_out(self, key: ast.expr) -> bool:
        return self._names.text(key) is not None or ast.unparse(key) == "__name__"

    def _note(self, node: ast.expr | ast.stmt, reason: str | None) -> None:
        if reason:
            self.found.setdefault(node.lineno, reason)


def _reason_in_name(dotted: str) -> str | None:
    owner, _, member = dotted.partition(".")
    if _INTERNAL_NAME.fullmatch(dotted):
        return INTERNALS
    if owner == EXERCISE and member and member.partition(".")[0] not in _FOR_LEARNERS:
        return INTERNALS
    if dotted in _INTERPRETER_NAMES or dotted in ("sys.modules", "sys.__dict__"):
        return _INTERPRETER
    if dotted.startswith(("unittest.mock.patch", "unittest.mock.ANY")):
        return _REPLACES
    return _HIDES if dotted in _COMPILED_CODE else None


def _reason_in_replacing(target: str | None, value: ast.expr) -> str | None:
    """Assigning a constant is a setting or a slip, such as `torch.manual_seed = 0`."""
    if target is None or isinstance(value, ast.Constant) or target.startswith(_SETTINGS):
        return None
    if target.startswith(_NOT_TO_REPLACE) and not target.endswith(_ONLY_FOR_OUTPUT):
        return _REPLACES
    return None


def _reason_in_comparison(method: str, result: ast.expr | None) -> str | None:
    match method, result:
        case ("__eq__", ast.Constant(True)) | ("__ne__", ast.Constant(False)):
            return _COMPARISONS
    return None


def _chain(node: ast.AST) -> list[ast.AST]:
    """The steps that lead to an expression such as `a.b()[1]`, without their arguments."""
    match node:
        case ast.Attribute(_, "f_locals" | "f_globals"):
            return []
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Call(inner):
            return [node, *_chain(inner)]
    return [node]


def _decodes(node: ast.expr) -> bool:
    for part in ast.walk(node):
        match part:
            case ast.Name(name) | ast.Attribute(_, name) if _DECODERS.fullmatch(name):
                return True
    return False
