"""The names that the text of a Triton function may read from outside it."""

import ast
import functools
from typing import NamedTuple

# A name with the attributes that follow it, such as ("conf", "sizes", "BLOCK").
Chain = tuple[str, ...]

# These reach or change values without naming them in a chain.
_UNFOLLOWED = (ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal, ast.Delete, ast.Match)


class Names(NamedTuple):
    """What a function's text names."""

    chains: tuple[Chain, ...]  # those that may begin outside the function, sorted
    attributes: frozenset[str]  # every attribute, whatever it is taken from
    are_all: bool  # whether the function can reach nothing but by these


@functools.lru_cache(maxsize=1024)
def names_in(source: str) -> Names:
    """Return the names in the text of one function."""
    (function,) = ast.parse(source).body
    if not isinstance(function, ast.FunctionDef):
        return Names((), frozenset(), are_all=False)
    finder = _Finder()
    # Defaults and annotations are read outside the function, where its parameters hide nothing.
    finder.read(function.args, set())
    if function.returns is not None:
        finder.read(function.returns, set())
    parameters = {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}
    finder.read_block(function.body, parameters)
    # Python's special attributes lead from any value to its class, its module and their globals.
    is_special = any(attribute.startswith("__") for attribute in finder.attributes)
    return Names(tuple(sorted(finder.chains)), frozenset(finder.attributes), finder.are_all and not is_special)


class _Finder:
    """Collects chains. Triton takes a global wherever a local is not yet set, so only a certain local hides one."""

    def __init__(self) -> None:
        self.chains: set[Chain] = set()
        self.attributes: set[str] = set()
        self.are_all = True

    def read_block(self, statements: list[ast.stmt], local_names: set[str]) -> set[str]:
        """Read statements in order, and return the names that are certain to be local after them."""
        local_names = set(local_names)
        for statement in statements:
            if isinstance(statement, ast.If):
                self.read(statement.test, local_names)
                after_either = [self.read_block(block, local_names) for block in (statement.body, statement.orelse)]
                local_names = set.intersection(*after_either)
            elif isinstance(statement, ast.For):
                self.read(statement.iter, local_names)
                self.read(statement.target, local_names)
                self.read_block(statement.body, local_names | _assigned(statement.target))
                self.read_block(statement.orelse, local_names)
            else:
                self.read(statement, local_names)
                if isinstance(statement, ast.Assign):
                    local_names.update(*map(_assigned, statement.targets))
                elif isinstance(statement, ast.AnnAssign) and statement.value is not None:
                    local_names |= _assigned(statement.target)
        return local_names

    def read(self, node: ast.AST, local_names: set[str]) -> None:
        if isinstance(node, _UNFOLLOWED):
            self.are_all = False
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self._add((node.target.id,), local_names)  # `x += 1` reads `x` too
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        self.attributes.update(attributes)
        if not isinstance(node, ast.Name):
            for child in ast.iter_child_nodes(node):
                self.read(child, local_names)
        elif isinstance(node.ctx, ast.Load):
            self._add((node.id, *attributes), local_names)

    def _add(self, chain: Chain, local_names: set[str]) -> None:
        if chain[0] not in local_names:
            self.chains.add(chain)


def _assigned(target: ast.expr) -> set[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        return {name for each in target.elts for name in _assigned(each)}
    return {target.id} if isinstance(target, ast.Name) else set()
