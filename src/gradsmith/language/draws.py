"""The pairing of a rule's random draws with those of its op, so that backward sees forward's noise.

A draw inside a nested op is the one that forward made inside that same op. If forward called it several
times, the call with the same arguments is meant, and failing that they pair in order. Every other draw of
the rule takes the next of forward's that is left. `gs.uniform` and `gs.normal` are counted apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from gradsmith.compiler.formula import Noise, Origin
from gradsmith.compiler.graph import Node, substitute, walk
from gradsmith.language.scope import Misuse

_OUTSIDE = "Draw the noise with `gs.uniform()` in the op and in its rule, and pass it on as an input."


def paired(function: object, forward: Sequence[Noise], rule: Sequence[Noise]) -> dict[Node, Node]:
    """For each draw of the rule that is one of forward's, the leaf of that one."""
    pairs: dict[Node, Node] = {}
    # The draws that may be meant -> how often the rule has asked for one, by a call and by a `vjp`.
    turns: dict[tuple[tuple[Node, ...], str], list[int]] = defaultdict(lambda: [0, 0])
    claimed: set[Node] = set()
    unnamed = []
    for draw in rule:
        if own := next((one for one in draw.origins if one.function is function), None):
            if own.position in range(len(forward)):
                pairs[draw.leaf] = forward[own.position].leaf
        elif found := _candidates(draw, forward, pairs):
            counts, is_vjp = turns[found], draw.origins[0].is_vjp
            pairs[draw.leaf] = found[0][counts[is_vjp] % len(found[0])]
            claimed.add(pairs[draw.leaf])
            counts[is_vjp] += 1
        elif not draw.origins or draw.origins[0].position >= 0:
            unnamed.append(draw)
    for (candidates, name), counts in turns.items():
        if len(candidates) > 1 and not {0, len(candidates)}.issuperset(counts):
            raise Misuse(
                f"uses the random op `{name}`, which its op calls {len(candidates)} times, so it is not "
                f"clear which call's noise is meant",
                f"Give it the same arguments as in that call, or use it once for each. {_OUTSIDE}",
            )
    for name in dict.fromkeys(draw.leaf.attr for draw in unnamed):
        left = [draw for draw in forward if draw.leaf.attr == name and draw.leaf not in claimed]
        pairs |= _in_order([draw for draw in unnamed if draw.leaf.attr == name], left)
    return pairs


def _in_order(unnamed: Sequence[Noise], left: Sequence[Noise]) -> dict[Node, Node]:
    taken, rest = left[: len(unnamed)], left[len(unnamed) :]
    nested = [draw for draw in taken if draw.origins]
    if nested and any(not draw.origins for draw in rest):
        raise Misuse(
            f"draws noise, and it is not clear whether that is its op's own or that of the nested "
            f"`{nested[0].origins[0].name}`",
            _OUTSIDE,
        )
    return {draw.leaf: other.leaf for draw, other in zip(unnamed, taken, strict=False)}


def _candidates(
    draw: Noise, forward: Sequence[Noise], pairs: dict[Node, Node]
) -> tuple[tuple[Node, ...], str] | None:
    """Forward's draws from the outermost op that has also made this one, and that op's name."""
    for origin in draw.origins:
        alike = [(one.leaf, its) for one in forward for its in one.origins if _is_alike(its, origin)]
        if alike:
            wanted, *others = _forms(
                [substitute(origin.operands, pairs), *(its.operands for _, its in alike)]
            )
            same = [leaf for (leaf, _), form in zip(alike, others, strict=True) if form == wanted]
            return tuple(same or (leaf for leaf, _ in alike)), origin.name
    return None


def _is_alike(a: Origin, b: Origin) -> bool:
    return a.function is b.function and a.position == b.position >= 0


def _forms(groups: Sequence[Sequence[Node]]) -> list[list[int]]:
    """A number for each node, which is the same for two that are the same expression."""
    numbers: dict[Hashable, int] = {}
    found: dict[Node, int] = {}
    for node in walk(node for group in groups for node in group):
        detail = node if node.op == "leaf" else repr(node.attr) if node.op == "const" else None
        found[node] = numbers.setdefault((node.op, detail, *(found[arg] for arg in node.args)), len(numbers))
    return [[found[node] for node in group] for group in groups]
