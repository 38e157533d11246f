"""What one top-level statement does to a notebook's global names, read from its syntax."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_BRANCHING = (ast.If, ast.For, ast.While, ast.Try, ast.With, ast.Match, ast.AsyncFor, ast.AsyncWith)
_ONLY_LOOK = {"print", "display", "help", "dp_lessons", "ex", "plt"}  # they change no argument
_DYNAMIC = {"exec", "globals", "get_ipython"}


@dataclass
class Names:
    binds: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # the part of `binds` that is imported
    changes: set[str] = field(default_factory=set)  # x.a = 1, x.append(1), f(x)
    uses: set[str] = field(default_factory=set)  # read while the statement runs
    uses_later: set[str] = field(default_factory=set)  # read when its functions are called
    changes_later: set[str] = field(default_factory=set)
    replaces: bool = True  # earlier values of `binds` no longer matter
    can_fail: bool = True
    dynamic: bool = False  # it may bind names that its syntax does not show


def names_in(statement: ast.stmt) -> Names:
    scope = _Scope()
    scope.visit(statement)
    names = scope.names
    names.replaces &= not isinstance(statement, _BRANCHING)
    names.dynamic |= bool(names.uses & _DYNAMIC)
    names.can_fail = not isinstance(statement, ast.FunctionDef | ast.ClassDef)
    return names


class _Scope(ast.NodeVisitor):
    """Visits one scope in the order in which Python would run it."""

    def __init__(self, arguments: Iterable[str] = ()) -> None:
        self.names = Names(binds=set(arguments))
        self.declared_global: set[str] = set()

    def _all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _use(self, names: Iterable[str]) -> None:
        self.names.uses |= set(names) - self.names.binds

    def _change(self, node: ast.expr) -> None:
        if name := _root(node):
            self.names.changes.add(name)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.names.binds.add(node.id)
        else:
            self._use([node.id])

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._change(node)
        self.generic_visit(node)

    visit_Subscript = visit_Attribute

    def visit_Expr(self, node: ast.Expr) -> None:
        """A call whose result is thrown away is there for its effect."""
        call = node.value
        if isinstance(call, ast.Call) and _root(call.func) not in _ONLY_LOOK:
            if isinstance(call.func, ast.Attribute):
                self._change(call.func)
            for argument in call.args:
                self._change(argument)
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._all([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._all([node.annotation, node.value, node.target if node.value else None])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._use([node.target.id])
        self._all([node.value, node.target])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self._all([node.value, node.target])

    def visit_For(self, node: ast.For) -> None:
        self._all([node.iter, node.target, *node.body, *node.orelse])

    def visit_comprehension(self, node: ast.comprehension) -> None:
        self._all([node.iter, node.target, *node.ifs])

    def visit_ExceptHandler(self, node: ast.ExceptHandler | ast.MatchAs | ast.MatchStar) -> None:
        if node.name:
            self.names.binds.add(node.name)
        self.generic_visit(node)

    visit_MatchAs = visit_MatchStar = visit_ExceptHandler

    def visit_Global(self, node: ast.Global) -> None:
        self.declared_global.update(node.names)

    def visit_alias(self, node: ast.alias) -> None:
        if node.name == "*":
            self.names.dynamic = True
            return
        name = node.asname or node.name.partition(".")[0]
        self.names.binds.add(name)
        self.names.imports.add(name)
        if "." in node.name and not node.asname:  # import a.b adds to an earlier import a.c
            self.names.replaces = False

    def visit_FunctionDef(self, node: _Function) -> None:
        spec = node.args
        arguments = [*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg]
        self.visit(spec)  # defaults and annotations
        body = _Scope(argument.arg for argument in arguments if argument)
        if isinstance(node, ast.Lambda):
            body.visit(node.body)
        else:
            self._all([*node.decorator_list, node.returns])
            self.names.binds.add(node.name)
            body._all(node.body)
        inner = body.names
        local = inner.binds - body.declared_global
        self.names.uses_later |= (inner.uses | inner.uses_later | body.declared_global) - local
        self.names.changes_later |= (
            inner.changes | inner.changes_later | body.declared_global
        ) - local

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._all([*node.decorator_list, *node.bases, *node.keywords])
        self._nested(node.body)
        self.names.binds.add(node.name)

    def visit_ListComp(self, node: _Comprehension) -> None:
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._nested([*node.generators, *results])

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def _nested(self, nodes: Iterable[ast.AST]) -> None:
        """A scope that runs at once and keeps its own names."""
        scope = _Scope()
        scope._all(nodes)
        self._use(scope.names.uses)
        self.names.changes |= scope.names.changes - scope.names.binds
        self.names.uses_later |= scope.names.uses_later
        self.names.changes_later |= scope.names.changes_later


def _root(node: ast.expr) -> str | None:
    """The `x` of `x.a[0].b`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
