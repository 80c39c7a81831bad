"""Local rewrites of a block's `forward`. Each turns a few calls into one of a function in `fused`.

A rewrite takes an expression, and returns whether it changed the tree. It moves no call past another, except the
products of one input.
"""

import ast
import copy
from dataclasses import dataclass, field
from typing import Any

from .dataflow import Flow, is_alias, target_of
from .formulas import Rotary

FUSED = "_gokern"  # the name by which a rewritten function knows the module `fused`
_NORMS = "rms_norm", "layer_norm"
_GATES = tuple(f"{FUSED}.{name}" for name in ("gate", "gated", "gated_halves"))
_PURE = "linear", *_NORMS  # which leave their input as it was, and return a new tensor
_RESHAPES = "view", "reshape", "unflatten"
_PERMUTATIONS = "transpose", "permute"
_READERS = *_RESHAPES, *_PERMUTATIONS, "contiguous", "size", "to", "float"


@dataclass
class Block:
    """A `forward` that is being rewritten."""

    flow: Flow
    roles: dict[str, str]  # by the source of a callee, such as "self.up_proj"
    does: list[str] = field(default_factory=list)  # for the summary
    activations: set[str] = field(default_factory=set)  # those that are fused
    rotations: list[Rotary] = field(default_factory=list)
    names: int = 0

    @property
    def self(self) -> ast.Name:
        arguments = self.flow.function.args
        return load([*arguments.posonlyargs, *arguments.args][0].arg)

    def role(self, node: Any) -> str:
        """Return what is called, if the node is a call."""
        return self.roles.get(dotted(node.func), "") if isinstance(node, ast.Call) else ""

    def applied(self, node: Any, *roles: str) -> Any:
        """Return the call that computes a value, if it has one argument and one of these roles."""
        call = self.flow.source(node)
        return call if self.role(call) in roles and _is_unary(call) else None

    def fresh(self) -> str:
        self.names += 1
        return f"{FUSED}_{self.names}"

    def strip(self, *calls: ast.Call) -> None:
        """Put each call's argument in its place."""
        for call in calls:
            self.flow.replace(call, call.args[0])


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def dotted(node: Any) -> str:
    """Return the source of a name or of its attribute at any depth, and otherwise ""."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def fused(function: str, *args: Any, keywords: Any = ()) -> ast.Call:
    return ast.Call(ast.Attribute(load(FUSED), function, ast.Load()), list(args), list(keywords))


def method(node: Any, *names: str) -> Any:
    """Return what a method is called on, if the node is a call of one of these."""
    called = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in names
    return node.func.value if called else None


def _is_unary(call: ast.Call) -> bool:
    return len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)


def operands(node: Any, operator: type) -> list[tuple[Any, Any]]:
    """Return a sum's or a product's operands, in both orders."""
    matches = isinstance(node, ast.BinOp) and isinstance(node.op, operator)
    return [(node.left, node.right), (node.right, node.left)] if matches else []


def gate_split(block: Block, node: Any) -> bool:
    """`activation(gate(x)) * up(x)`"""
    for left, right in operands(node, ast.Mult):
        activation, up = block.applied(left, "activation"), block.applied(right, "linear")
        gate = activation and block.applied(activation.args[0], "linear")
        if not (gate and up and isinstance(x := gate.args[0], ast.Name) and dotted(up.args[0]) == x.id):
            continue
        if block.flow.is_steady(x.id, gate, up) and block.flow.are_adjacent(activation, gate, up, node):
            block.strip(gate, up, activation)
            block.flow.replace(node, fused("gated", block.self, gate.func, activation.func, up.func, node.left))
            block.activations.add(dotted(activation.func))
            block.does.append("gated_linear")
            return True
    return False


def gate_merged(block: Block, node: Any) -> bool:
    """`gate, up = both(x).chunk(2, -1)`, and `activation(gate) * up`"""
    flow = block.flow
    for left, right in operands(node, ast.Mult):
        activation = block.applied(left, "activation")
        gate, up = activation and flow.sole_definition(activation.args[0]), flow.sole_definition(right)
        if not (gate and up and set(getattr(pair := flow.parent[gate], "elts", ())) == {gate, up}):
            continue
        chunk = flow.statement(gate).value
        both = method(chunk, "chunk") and block.applied(chunk.func.value, "linear")
        if not both or [ast.unparse(arg) for arg in chunk.args + chunk.keywords] not in (["2", "-1"], ["2", "dim=-1"]):
            continue
        if flow.are_adjacent(both, chunk, activation, node):
            block.strip(both, activation)
            flow.replace(chunk, chunk.func.value)
            flow.replace(pair, gate)
            x = node.left if node.right is right else node.right
            first = ast.Constant(pair.elts[0] is gate)
            flow.replace(node, fused("gated_halves", block.self, both.func, activation.func, x, first))
            block.activations.add(dotted(activation.func))
            block.does.append("gated_linear")
            return True
    return False


def gate(block: Block, node: Any) -> bool:
    """`activation(a) * b`"""
    for left, right in operands(node, ast.Mult):
        activation = block.applied(left, "activation")
        # The other operand is now computed first, so it must be unable to change the activation's input.
        safe = activation and (isinstance(right, ast.Name) or block.role(activation.args[0]) in _PURE)
        if safe and block.flow.are_adjacent(activation, node):
            block.strip(activation)
            ordered = node.left, node.right, ast.Constant(node.right is right)
            block.flow.replace(node, fused("gate", block.self, activation.func, *ordered))
            block.activations.add(dotted(activation.func))
            block.does.append("gated activation")
            return True
    return False


def gate_consumer(block: Block, node: Any) -> bool:
    """`down(gated)`, where nothing else takes what one of the rewrites above computes"""
    gated = block.role(node) == "linear" and _is_unary(node) and block.flow.source(node.args[0])
    if not (isinstance(gated, ast.Call) and dotted(gated.func) in _GATES and not gated.keywords):
        return False
    if not block.flow.are_adjacent(gated, node):
        return False
    gated.keywords.append(ast.keyword("consumer", copy.deepcopy(node.func)))
    return True


def activated(block: Block, node: Any) -> bool:
    """`activation(layer(x))`"""
    layer = block.role(node) == "activation" and _is_unary(node) and block.applied(node.args[0], "linear")
    if not (layer and block.flow.are_adjacent(layer, node)):
        return False
    block.strip(layer)
    block.flow.replace(node, fused("activated", layer.func, node.func, node.args[0]))
    block.activations.add(dotted(node.func))
    block.does.append("linear with activation")
    return True


def _dropout(block: Block, call: Any) -> Any:
    """Return what stands for a dropout in `fused`: its module, or the function with its settings."""
    if block.role(call) == "dropout" and _is_unary(call):
        return call.func
    if block.role(call) != "dropout function" or not call.args:
        return None
    settings = dict(zip(("p", "training"), call.args[1:], strict=False)) | {k.arg: k.value for k in call.keywords}
    steady = all(isinstance(v, ast.Constant) or dotted(v).startswith(block.self.id + ".") for v in settings.values())
    if not steady or len(call.args) > 3 or set(settings) != {"p", "training"}:
        return None
    return ast.Tuple([call.func, settings["p"], settings["training"]], ast.Load())


def _residual(block: Block, node: Any, first: bool) -> bool:
    flow = block.flow
    for value, residual in operands(node, ast.Add):
        dropouts, call = list[Any](), flow.source(value)
        while _dropout(block, call):
            dropouts.insert(0, call)
            call = flow.source(call.args[0])
        if first:
            target = flow.sole_definition(call)
            call = target and flow.parent[target].elts[0] is target and flow.statement(target).value
        fits = block.role(call) == ("adds to first" if first else "adds")
        fits = fits or (not first and block.role(call) == "linear" and _is_unary(call))
        if not (fits and isinstance(residual, ast.Name) and flow.are_adjacent(call, *dropouts, node)):
            continue
        if flow.is_steady(residual.id, call, node):
            steps = ast.Tuple([_dropout(block, dropout) for dropout in dropouts], ast.Load())
            function = "plus_first" if first else "plus"
            flow.replace(call, fused(function, call.func, steps, load(residual.id), *call.args, keywords=call.keywords))
            block.strip(*dropouts)
            flow.replace(node, node.left if node.right is residual else node.right)
            block.does.append("linear with residual")
            return True
    return False


def residual(block: Block, node: Any) -> bool:
    """`residual + dropout(part(...))`, where the part is a linear layer or ends in one"""
    return _residual(block, node, False)


def residual_of_first(block: Block, node: Any) -> bool:
    """`y, _ = part(...)`, and `residual + dropout(y)`"""
    return _residual(block, node, True)


def sum_and_norm(block: Block, node: Any) -> bool:
    """`norm(a + b)`, where the sum may be kept too"""
    flow = block.flow
    if not operands(node, ast.Add):
        return False
    parent = flow.parent[node]
    if block.role(parent) in _NORMS and _is_unary(parent):
        both = fused("add_norm", parent.func, node.left, node.right)
        flow.replace(parent, ast.Subscript(both, ast.Constant(0), ast.Load()))
        block.does.append("add_" + block.role(parent))
        return True
    if not isinstance(total := target_of(parent), ast.Name):
        return False
    names = {total.id}
    for statement in flow.after(node):
        if not is_alias(statement):
            break
        (names.add if statement.value.id in names else names.discard)(target_of(statement).id)  # type: ignore[attr-defined]
    else:
        return False
    calls = [each for each in flow.expressions() if flow.statement(each) is statement and isinstance(each, ast.Call)]
    norm = calls[-1] if calls else None
    if not (norm and block.role(norm) in _NORMS and _is_unary(norm) and dotted(norm.args[0]) in names):
        return False
    if not all(norm in ast.walk(each) for each in ast.walk(statement) if isinstance(each, ast.Call | ast.NamedExpr)):
        return False
    normed, statements = block.fresh(), flow.block(node)
    targets = ast.Tuple([ast.Name(normed, ast.Store()), total], ast.Store())
    flow.replace(parent, ast.Assign([targets], fused("add_norm", norm.func, node.left, node.right)))
    flow.replace(norm, load(normed))
    freeing = ast.copy_location(ast.Delete([ast.Name(normed, ast.Del())]), statement)
    statements.insert(statements.index(statement) + 1, freeing)
    block.does.append("add_" + block.role(norm))
    return True


def norm_beside(block: Block, node: Any) -> bool:
    """`residual = x`, and then `y = norm(x)`"""
    flow, statement = block.flow, block.flow.parent[node]
    if not (block.role(node) in _NORMS and _is_unary(node) and isinstance(normed := target_of(statement), ast.Name)):
        return False
    place = flow.block(node).index(statement)
    alias: Any = flow.block(node)[place - 1]
    if not (place and is_alias(alias) and alias.value.id == dotted(node.args[0]) and target_of(alias).id != normed.id):
        return False
    targets = ast.Tuple([normed, ast.Name(target_of(alias).id, ast.Store())], ast.Store())
    flow.replace(statement, ast.Assign([targets], fused("norm_beside", node.func, node.args[0])))
    return True


def head_and_loss(block: Block, node: Any) -> bool:
    """`logits = head(x)`, and later `self.loss_function(logits, labels, ...)`, where the labels are an argument"""
    flow = block.flow
    if not (isinstance(node, ast.Call) and dotted(node.func) == f"{block.self.id}.loss_function"):
        return False
    given = dict[Any, Any](zip(("logits", "labels"), node.args, strict=False)) | {k.arg: k.value for k in node.keywords}
    logits, labels = dotted(given.get("logits")), dotted(given.get("labels"))
    if not logits or labels not in [each.arg for each in flow.function.args.args + flow.function.args.kwonlyargs]:
        return False
    for call in list(flow.expressions()):
        ours = block.role(call) == "linear" and _is_unary(call) and not isinstance(flow.parent[call], ast.Call)
        if ours and dotted(target_of(flow.statement(call))) == logits:
            flow.replace(call, fused("head", block.self, load(labels), call.func, call.args[0]))
            block.does.append("linear with loss")
    flow.replace(node.func, fused("loss_function", block.self, node.func))
    block.does.append("cross_entropy")
    return True


def _takes_any_strides(block: Block, node: Any, views: list[ast.Attribute], permuted: bool = False) -> bool:
    """Return whether a product's result may be part of a wider one, once the `views` that this finds are reshapes.

    Whoever reads a `permuted` result expects gaps. Autograd refuses a write into such a part.
    """
    flow = block.flow
    for use in flow.consumers(node):
        parent = flow.parent[use]
        call = flow.parent[parent] if isinstance(parent, ast.Attribute) else None
        if isinstance(parent, ast.AugAssign) or isinstance(getattr(parent, "ctx", None), ast.Store):
            fine = False
        elif call is None:
            fine = permuted or isinstance(parent, ast.BinOp) or block.role(parent) in _NORMS
        elif method(call, *_RESHAPES) is use:
            views += [parent] if parent.attr == "view" else []
            to_a_type = len(call.args) == 1 and isinstance(call.args[0], ast.Attribute)
            fine = not to_a_type and not call.keywords and _takes_any_strides(block, call, views, permuted)
        elif method(call, *_PERMUTATIONS) is use:
            fine = _takes_any_strides(block, call, views, True)
        elif permuted:
            fine = not parent.attr.endswith("_")
        else:
            fine = parent.attr in ("contiguous", "shape", "size", "dtype", "device")
        if not fine:
            return False
    return True


def _may_write(statement: ast.stmt) -> bool:
    """Return whether a statement may change a tensor in place."""
    in_place = any(isinstance(each, ast.Attribute) and each.attr.endswith("_") for each in ast.walk(statement))
    return in_place or not isinstance(target_of(statement), ast.Name | ast.Tuple)


def _only_reads(block: Block, span: list[ast.stmt], last: ast.Call) -> bool:
    """Return whether no call ahead of `last` can change its input, even through a view."""
    calls = [each for statement in span for each in ast.walk(statement) if isinstance(each, ast.Call)]
    return all(block.role(call) in _PURE or method(call, *_READERS) or last in ast.walk(call) for call in calls)


def projections(block: Block, node: Any) -> bool:
    """`q(x)`, `k(x)` and `v(x)`"""
    flow = block.flow
    if not (block.role(node) == "linear" and _is_unary(node) and isinstance(x := node.args[0], ast.Name)):
        return False
    calls, views = list[Any](), list[ast.Attribute]()
    for call in flow.expressions():
        if not (block.role(call) == block.role(node) and _is_unary(call) and dotted(call.args[0]) == x.id):
            continue
        if flow.block(call) is not flow.block(node) or len(calls) == 3 or not flow.is_steady(x.id, node, call):
            continue
        span, found = flow.span([node, call]), list[ast.Attribute]()
        if _only_reads(block, span, call) and not any(map(_may_write, span)) and _takes_any_strides(block, call, found):
            calls.append(call)
            views += found
    if len(calls) < 2 or calls[0] is not node:
        return False
    for view in views:
        view.attr = "reshape"
    results, statement = block.fresh(), flow.statement(node)
    joint = fused("projections", load(x.id), *(copy.deepcopy(call.func) for call in calls))
    assignment = ast.copy_location(ast.Assign([ast.Name(results, ast.Store())], joint), statement)
    flow.block(node).insert(flow.block(node).index(statement), assignment)
    for i, call in enumerate(calls):
        flow.replace(call, ast.IfExp(load(results), ast.Subscript(load(results), ast.Constant(i), ast.Load()), call))
    block.does.append("multi_linear")
    return True


def _is_attended(block: Block, node: Any) -> bool:
    """Return whether a value only goes to an attention function, or to a cache on its way there."""
    flow = block.flow
    calls = [flow.parent[use] for use in flow.consumers(node)]
    attended = [block.role(call) == "attention" for call in calls]
    return any(attended) and all(found or method(call, "update") for found, call in zip(attended, calls, strict=True))


def needless_copy(block: Block, node: Any) -> bool:
    """`x.transpose(1, 2).contiguous()` for transformers' attention functions, all of which take it uncopied"""
    x = method(node, "contiguous")
    if not (method(x, *_PERMUTATIONS) and _is_attended(block, node)):
        return False
    block.flow.replace(node, x)
    return True


def scaled_query(block: Block, node: Any) -> bool:
    """`attention(self, q * self.factor, ..., scaling=1.0)`"""
    flow = block.flow
    if block.role(node) != "attention" or len(node.args) < 2 or isinstance(node.args[0], ast.Starred):
        return False
    if not any(each.arg == "scaling" and ast.unparse(each.value) == "1.0" for each in node.keywords):
        return False
    query = flow.source(node.args[1])
    while inner := method(query, *_RESHAPES, *_PERMUTATIONS):
        query = flow.source(inner)
    for value, factor in operands(query, ast.Mult):
        if block.roles.get(dotted(factor)) == "number":
            flow.replace(query, value)
            keywords = [each for each in node.keywords if each.arg != "scaling"]
            flow.replace(node, fused("attend_scaled", block.self, node.func, factor, *node.args, keywords=keywords))
            return True
    return False


# In the order of preference
PEEPHOLES = (
    needless_copy,
    scaled_query,
    gate_split,
    gate_merged,
    gate,
    gate_consumer,
    activated,
    residual,
    sum_and_norm,
    residual_of_first,
    projections,
    norm_beside,
    head_and_loss,
)


def fuse(block: Block) -> None:
    for peephole in PEEPHOLES:
        while any(peephole(block, node) for node in list(block.flow.expressions())):
            block.flow = Flow(block.flow.function)
