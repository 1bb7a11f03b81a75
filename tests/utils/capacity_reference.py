"""A reference for the capacity options in Python loops, from their documentation. It shares no code with slots.py."""

import math
from collections import Counter
from decimal import Decimal

import torch


def compute_capacity(T, L, k, E, *, capacity_factor=None, expert_capacity=None, rounding="floor", min_capacity=1,
                     scope="batch", **_):  # fmt: skip
    """Return C for a call of T tokens in sequences of L."""
    if expert_capacity is not None:
        return expert_capacity
    T = L if scope == "sequence" else T
    if L == 1:
        return T
    numerator, denominator = Decimal(str(capacity_factor)).as_integer_ratio()
    C, remainder = divmod(numerator * T * k, denominator * E)
    if rounding == "ceil" and remainder:
        C += 1
    return min(max(C, min_capacity), T)


def assign_slots(topk_ids, topk_weights, E, L, *, router_scores=None, padding=None, priority="position",
           overflow="drop", renormalize=False, scope="batch", **sizes):  # fmt: skip
    """Return the ids [T, k] with E for no expert, the differentiable weights [T, k], and the dropped count.

    The keywords after `padding` are the backend's options.
    """
    T, k = topk_ids.shape
    C = compute_capacity(T, L, k, E, scope=scope, **sizes)
    requested_ids = topk_ids.tolist()
    priorities = [[-math.inf if math.isnan(weight) else weight for weight in row] for row in topk_weights.tolist()]
    choices = []  # each token's valid columns, by descending weight
    for t in range(T):
        columns = [j for j in range(k) if 0 <= requested_ids[t][j] < E and not (padding is not None and padding[t])]
        choices.append(sorted(columns, key=lambda j, t=t: -priorities[t][j]))

    tokens = [t for t in range(T) if choices[t]]
    if priority == "token":
        tokens.sort(key=lambda t: -priorities[t][choices[t][0]])
    if priority in ("choice", "token"):
        pending = [(t, choices[t][n]) for n in range(k) for t in tokens if n < len(choices[t])]
    else:
        pending = [(t, j) for t in tokens for j in choices[t]]
    if priority == "score":
        pending.sort(key=lambda pair: -priorities[pair[0]][pair[1]])

    new_ids = [[E] * k for _ in range(T)]
    tried = [set(row) for row in requested_ids]
    load = Counter()
    for attempt in range(3 if overflow == "reroute" else 1):
        rejected = []
        for t, j in pending:
            expert = requested_ids[t][j]
            if attempt:
                row = router_scores[t].tolist()
                untried = [e for e in range(E) if e not in tried[t] and row[e] > -math.inf]
                expert = max(untried, key=row.__getitem__, default=None)
                tried[t].add(expert)
            bucket = (t // L if scope == "sequence" else 0, expert)
            if expert is not None and load[bucket] < C:
                load[bucket] += 1
                new_ids[t][j] = expert
            else:
                rejected.append((t, j))
        pending = rejected

    new_weights = topk_weights.masked_fill(torch.ones_like(topk_weights, dtype=torch.bool), 0)
    for t in tokens:
        kept = [j for j in choices[t] if new_ids[t][j] < E]
        kept_sum = topk_weights[t, kept].sum()
        scale = topk_weights[t, choices[t]].sum() / kept_sum if renormalize and kept_sum != 0 else 1
        new_weights[t, kept] = topk_weights[t, kept] * scale
    return torch.tensor(new_ids, dtype=torch.int64).view(T, k), new_weights, len(pending)
