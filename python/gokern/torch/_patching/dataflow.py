"""Where the values of a function's local names come from, and where they go."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

_SIMPLE = ast.Assign, ast.AnnAssign, ast.Return, ast.Expr
_NESTING = ast.If, ast.For, ast.While, ast.With
_ALWAYS_EVALUATED = ast.Call, ast.keyword, ast.BinOp, ast.Attribute, ast.Subscript, ast.Tuple, ast.Starred
_DEFERRED = ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp


def target_of(statement: ast.AST) -> Any:
    """Return what a statement assigns to, if it is a plain assignment."""
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return statement.targets[0]
    return statement.target if isinstance(statement, ast.AnnAssign) and statement.value else None


def stores(node: ast.AST, name: str) -> bool:
    return any(
        isinstance(each, ast.Name) and each.id == name and not isinstance(each.ctx, ast.Load) for each in ast.walk(node)
    )


def is_alias(statement: Any) -> bool:
    """Return whether a statement only gives a value another name."""
    return isinstance(target_of(statement), ast.Name) and isinstance(statement.value, ast.Name)


class Flow:
    """A function's tree as it is now. After a change, make another."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.function = function
        self.parent: dict[ast.AST, Any] = {
            child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)
        }
        self._block: dict[ast.AST, list[ast.stmt]] = {}
        self._enter(function.body)

    def _enter(self, block: list[ast.stmt]) -> None:
        for statement in block:
            self._block[statement] = block
            if isinstance(statement, _NESTING):
                self._enter(statement.body)
                self._enter(getattr(statement, "orelse", []))

    def expressions(self) -> Iterator[Any]:
        """Yield the expressions that are evaluated exactly once when their statement is, the outer ones first."""

        def within(node: ast.AST) -> Iterator[ast.AST]:
            yield node
            for child in ast.iter_child_nodes(node) if isinstance(node, _ALWAYS_EVALUATED) else ():
                yield from within(child)

        for statement in self._block:
            if isinstance(statement, _SIMPLE) and statement.value:
                yield from within(statement.value)

    def statement(self, node: ast.AST) -> Any:
        while not isinstance(node, ast.stmt):
            node = self.parent[node]
        return node

    def block(self, node: ast.AST) -> list[ast.stmt]:
        """Return the statements among which a node's is. It is empty within a `try` or an inner function."""
        return self._block.get(self.statement(node), [])

    def after(self, node: ast.AST) -> list[ast.stmt]:
        block = self.block(node)
        return block[block.index(self.statement(node)) + 1 :] if block else []

    def span(self, nodes: Iterable[ast.AST]) -> list[ast.stmt]:
        """Return the statements from the first of these nodes to the last. They must be in one block."""
        statements = [self.statement(node) for node in nodes]
        block = self._block[statements[0]]
        places = [block.index(statement) for statement in statements]
        return block[min(places) : max(places) + 1]

    def are_adjacent(self, *nodes: ast.AST) -> bool:
        """Return whether nothing else is called between the statement of the first of these nodes and the last node."""
        own, span = [self.statement(node) for node in nodes], self.span(nodes)
        calls = [each for statement in span[1:] for each in ast.walk(statement) if isinstance(each, ast.Call)]
        alone = all(call in nodes or nodes[-1] in ast.walk(call) for call in calls)
        return alone and all(statement in own or is_alias(statement) for statement in span)

    def is_steady(self, name: str, *nodes: ast.AST) -> bool:
        """Return whether a name has one value at all these nodes."""
        span = self.span(nodes)
        walrus = any(isinstance(each, ast.NamedExpr) for each in ast.walk(span[-1]))
        return not walrus and not any(stores(statement, name) for statement in span[:-1])

    def _reads(self, node: ast.AST, name: str) -> list[ast.Name]:
        return [
            each
            for each in ast.walk(node)
            if isinstance(each, ast.Name)
            and each.id == name
            and (not isinstance(each.ctx, ast.Store) or isinstance(self.parent[each], ast.AugAssign))
        ]

    def uses(self, target: ast.Name) -> set[ast.Name]:
        """Return every read that may see what an assignment gives to a name."""
        name, statement = target.id, self.statement(target)
        found = {each for node in self.parent if isinstance(node, _DEFERRED) for each in self._reads(node, name)}
        while statement is not self.function:
            for later in self.after(statement):
                if any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(later)):
                    return set(self._reads(self.function, name))
                found.update(self._reads(later, name))
                if isinstance(later, ast.Return) or (target_of(later) and stores(target_of(later), name)):
                    return found
            statement = self.parent[statement]
            if not isinstance(statement, ast.If | ast.With) and statement is not self.function:
                return set(self._reads(self.function, name))
        return found

    def sole_definition(self, read: Any) -> Any:
        """Return the target, earlier in the same block, whose value only this read of a name sees."""
        block = self.block(read) if isinstance(read, ast.Name) else []
        for statement in reversed(block[: block.index(self.statement(read))] if block else []):
            if stores(statement, read.id):
                whole = target_of(statement)
                parts = whole.elts if isinstance(whole, ast.Tuple) else [whole]
                named = [part for part in parts if isinstance(part, ast.Name) and part.id == read.id]
                return named[0] if len(named) == 1 and self.uses(named[0]) == {read} else None
        return None

    def source(self, node: Any) -> Any:
        """Return the expression that computes a value, looking through names that carry it nowhere else."""
        while (target := self.sole_definition(node)) and target is target_of(self.statement(target)):
            node = self.statement(target).value
        return node

    def consumers(self, node: Any) -> list[ast.AST]:
        """Return the nodes that stand for an expression's value where it is used."""
        parent: Any = self.parent[node]
        target = target_of(self.parent[parent] if isinstance(parent, ast.Tuple) else parent)
        if isinstance(parent, ast.Tuple):
            paired = isinstance(target, ast.Tuple) and len(target.elts) == len(parent.elts)
            starred = paired and ast.Starred in map(type, target.elts + parent.elts)
            target = target.elts[parent.elts.index(node)] if paired and not starred else None
        return list(self.uses(target)) if isinstance(target, ast.Name) else [node]

    def replace(self, old: ast.AST, new: ast.AST) -> None:
        parent = self.parent[new] = self.parent[old]
        if not hasattr(new, "lineno"):
            ast.copy_location(new, old)
        for field, value in ast.iter_fields(parent):
            if value is old:
                setattr(parent, field, new)
            elif isinstance(value, list) and old in value:
                value[value.index(old)] = new
