"""Helpers that query, traverse and extend FX graphs."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from moe_compile import torch_compat


def get_fake_value(node: Node) -> Any:
    """Return the fake value that tracing stored in `node.meta`."""
    return node.meta.get("example_value", node.meta.get("val"))


def get_shape(node: Node) -> tuple[int, ...]:
    return tuple(get_fake_value(node).shape)


def get_numel(node: Node) -> int:
    return get_fake_value(node).numel()


def get_example_shape(node: Node) -> tuple[int, ...]:
    """Return the shape on the example inputs, without adding a guard. It is () if `node` is not a tensor."""
    fake = get_fake_value(node)
    return tuple(map(torch_compat.get_hint, fake.shape)) if isinstance(fake, Tensor) else ()


def is_float(node: Node) -> bool:
    return isinstance(get_fake_value(node), Tensor) and get_fake_value(node).is_floating_point()


def is_index(node: Node) -> bool:
    return isinstance(get_fake_value(node), Tensor) and not is_float(node) and get_fake_value(node).dtype != torch.bool


def get_op_name(node: Node) -> str:
    """Return the operator's base name, such as "topk" for `torch.topk`, `Tensor.topk` and `aten.topk.default`."""
    if node.op not in ("call_function", "call_method"):
        return node.op
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def writes_first_argument(node: Node) -> bool:
    return get_op_name(node) == "setitem" or (get_op_name(node).endswith("_") and not get_op_name(node).endswith("__"))


def get_argument(node: Node, index: int, keyword: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(keyword, default)


def find_reachable_nodes(roots: Iterable[Node], get_neighbors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return `roots` and every node that is reachable from them through `get_neighbors`."""
    visited = set(roots)
    pending = list(visited)
    while pending:
        for node in get_neighbors(pending.pop()):
            if node not in visited:
                visited.add(node)
                pending.append(node)
    return visited


def find_ancestors(roots: Iterable[Node], stop: Collection[Node] = ()) -> set[Node]:
    """Return `roots` and their transitive inputs. The search includes the nodes in `stop`, but not their inputs."""
    return find_reachable_nodes(roots, lambda node: () if node in stop else node.all_input_nodes)


def find_descendants(roots: Iterable[Node]) -> set[Node]:
    return find_reachable_nodes(roots, lambda node: node.users)


def find_ancestors_through(roots: Iterable[Node], is_traversed: Callable[[Node], object]) -> set[Node]:
    """Return `roots` and their transitive inputs. The search ends at, and includes, each node that is not traversed."""
    return find_reachable_nodes(roots, lambda node: node.all_input_nodes if is_traversed(node) else ())


def find_users_where(roots: Iterable[Node], predicate: Callable[[Node], object]) -> set[Node]:
    """Return `roots` and the transitive users that they reach through nodes that all satisfy `predicate`."""
    return find_reachable_nodes(roots, lambda node: filter(predicate, node.users))


def get_graph_modules(module: GraphModule) -> list[GraphModule]:
    """Return `module` and its subgraphs at every depth."""
    return [submodule for submodule in module.modules() if isinstance(submodule, GraphModule)]


def get_source_location(node: Node | None) -> str:
    """Return the "file:line" of the user's statement that created `node`."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', (node and node.stack_trace) or "")
    torch_paths = tuple(f"{path}/" for path in torch.__path__)
    return next((f"{file}:{line}" for file, line in reversed(frames) if not file.startswith(torch_paths)), "unknown")


def emit_call(graph: Graph, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call of `function` at the insertion point of `graph`, and compute its fake value."""
    node = graph.call_function(function, args, kwargs)
    key = "example_value" if "example_value" in node.all_input_nodes[0].meta else "val"
    fakes = torch_compat.tree_leaves([get_fake_value(source) for source in node.all_input_nodes])
    with torch_compat.get_fake_mode(next(fake for fake in fakes if isinstance(fake, Tensor))), torch.no_grad():
        node.meta[key] = function(*map_arg(args, get_fake_value), **map_arg(kwargs, get_fake_value))
    return node
