"""MoE layers that Dynamo captures in one graph, one for each way to write the dispatch."""

import math

import torch
import torch.nn.functional as F
from torch import nn

E, H, I, K = 6, 16, 24, 2


def create_weight(*shape, fan_in):
    return nn.Parameter(torch.randn(*shape) * fan_in**-0.5)


class Routed(nn.Module):
    def __init__(self, top_k=K):
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(H, E, bias=False)

    def route(self, x):
        weights, ids = self.router(x).softmax(-1).topk(self.top_k, dim=-1)
        return ids, weights / weights.sum(-1, keepdim=True) if self.top_k > 1 else weights

    def get_routing_matrix(self, x):
        ids, weights = self.route(x)
        return x.new_zeros(*x.shape[:-1], E).scatter(-1, ids, weights.to(x.dtype))


class Stacked(Routed):
    """Weights [E, out, in], with methods that a subclass may override."""

    def __init__(self, top_k=K):
        super().__init__(top_k)
        self.w1, self.w3, self.w2 = (
            create_weight(E, I, H, fan_in=H),
            create_weight(E, I, H, fan_in=H),
            create_weight(E, H, I, fan_in=I),
        )

    def act(self, gate, up):
        return F.silu(gate) * up

    def apply_selected_experts(self, x, ids):
        gate, up = (torch.einsum("th,tkih->tki", x, w[ids]) for w in (self.w1, self.w3))
        return torch.einsum("tki,tkhi->tkh", self.act(gate, up), self.w2[ids])

    def apply_all_experts(self, rows):
        """Map rows [E, n, H] to outputs [E, n, H]."""
        return self.act(rows @ self.w1.mT, rows @ self.w3.mT) @ self.w2.mT


class Gather(Stacked):
    def combine(self, outputs, weights):
        return torch.einsum("tkh,tk->th", outputs, weights)

    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        return self.combine(self.apply_selected_experts(flat, ids), weights).view_as(x)


class GatherTop1(Stacked):
    def forward(self, x):
        flat = x.reshape(-1, H)
        weights, ids = self.router(flat).softmax(-1).max(-1)
        hidden = self.act(torch.bmm(self.w1[ids], flat[..., None]), torch.bmm(self.w3[ids], flat[..., None]))
        return (torch.bmm(self.w2[ids], hidden).squeeze(-1) * weights[:, None]).view_as(x)


class GatherUnweighted(Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        return self.apply_selected_experts(flat, self.router(flat).argmax(-1, keepdim=True)).view_as(x)


class GatherInterleaved(Routed):
    """Biases, clamps and interleaved rows, on [batch, sequence] tokens."""

    def __init__(self):
        super().__init__()
        self.w_in, self.b_in = create_weight(E, 2 * I, H, fan_in=H), create_weight(E, 2 * I, fan_in=4)
        self.w_out, self.b_out = create_weight(E, H, I, fan_in=I), create_weight(E, H, fan_in=4)
        self.alpha, self.limit = 1.702, 0.9

    def forward(self, x):
        ids, weights = self.route(x)
        gate_up = torch.einsum("bskch,bsh->bskc", self.w_in[ids], x) + self.b_in[ids]
        gate, up = gate_up[..., ::2].clamp(max=self.limit), gate_up[..., 1::2].clamp(-self.limit, self.limit)
        out = torch.einsum("bskhi,bski->bskh", self.w_out[ids], gate * torch.sigmoid(self.alpha * gate) * (up + 1))
        out += self.b_out[ids]
        return (out * weights[..., None]).sum(2)


class GatherSorted(Stacked):
    """The router sorts all experts and keeps the first k."""

    def forward(self, x):
        flat = x.view(-1, H)
        scores = self.router(flat).sigmoid()
        ids = scores.argsort(-1, descending=True)[:, :K]
        return (self.apply_selected_experts(flat, ids) * scores.gather(1, ids).unsqueeze(-1)).sum(1).view_as(x)


class Grouped(Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        order = ids.flatten().argsort(stable=True)
        offsets = F.one_hot(ids.flatten(), E).sum(0).cumsum(0).int()
        index = (order // K)[:, None].expand(-1, H)
        rows = flat.gather(0, index)

        def project(rows, w):
            return torch._grouped_mm(rows, w.mT, offs=offsets)

        out = project(self.act(project(rows, self.w1), project(rows, self.w3)), self.w2)
        return torch.zeros_like(flat).scatter_add(0, index, out * weights.flatten()[order, None]).view_as(x)


class DenseBatched(Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        return (
            (self.apply_all_experts(flat.expand(E, -1, -1)) * self.get_routing_matrix(flat).T[..., None])
            .sum(0)
            .view_as(x)
        )


class DenseEinsum(Routed):
    """Ungated, with the weights transposed and the sum over experts inside the second einsum."""

    def __init__(self):
        super().__init__()
        self.w_in, self.w_out = create_weight(E, H, I, fan_in=H), create_weight(E, I, 10, fan_in=I)

    def forward(self, x):
        hidden = F.gelu(torch.einsum("bsh,ehi->bsei", x, self.w_in), approximate="tanh")
        return torch.einsum("bsei,eio->bso", hidden * self.get_routing_matrix(x)[..., None], self.w_out)


class DenseScoreFirst(Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        logits = self.router(flat)
        top_logits, ids = logits.topk(K)
        scores = torch.full_like(logits, -math.inf).scatter_(1, ids, top_logits).sigmoid()
        return self.apply_all_experts(flat * scores.T[..., None]).sum(0).view_as(x)


class DenseFlatWeights(Routed):
    """All experts' rows in one matrix, with a parameter that is not contiguous."""

    def __init__(self):
        super().__init__()
        self.w_in = create_weight(E * I, H, fan_in=H)
        self.w_out = nn.Parameter((torch.randn(E, H, I) * I**-0.5).mT)

    def forward(self, x):
        flat = x.view(-1, H)
        out = (flat @ self.w_in.view(E, I, H).mT).relu().square() @ self.w_out
        return torch.einsum("eth,te->th", out, self.get_routing_matrix(flat)).view_as(x)


class DenseWide(Routed):
    """All experts concatenated in one Linear, as in a dense MLP that was split into experts."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(H, E * I), nn.Linear(H, E * I), nn.Linear(E * I, H, bias=False)

    def forward(self, x):
        hidden = (F.silu(self.gate(x)) * self.up(x)).unflatten(-1, (E, I))
        return self.down((hidden * self.get_routing_matrix(x)[..., None]).flatten(-2))


class DenseWideMasked(DenseWide):
    def forward(self, x):
        return self.down(self.up(x).relu() * self.get_routing_matrix(x).repeat_interleave(I, -1))


class HashedByPosition(Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        return self.apply_selected_experts(flat, (torch.arange(len(flat)) % E)[:, None]).view_as(x)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(H, I, bias=False), nn.Linear(H, I, bias=False), nn.Linear(I, H)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PerExpert(Routed):
    def __init__(self, expert=MLP):
        super().__init__()
        self.experts = nn.ModuleList(expert() for _ in range(E))


class ModulesStacked(PerExpert):
    def forward(self, x):
        outputs = torch.stack([expert(x) for expert in self.experts], -1)
        logits = self.router(x)
        top_logits, ids = logits.topk(K)
        return (
            outputs * torch.full_like(logits, -math.inf).scatter(-1, ids, top_logits).softmax(-1)[..., None, :]
        ).sum(-1)


class ModulesAccumulated(PerExpert):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(H, I), nn.ReLU(inplace=True), nn.Dropout(0), nn.Linear(I, H)))

    def forward(self, x):
        ids, weights = self.route(x)
        y = torch.zeros_like(x)
        for expert_index, expert in enumerate(self.experts):
            y.add_(expert(x) * (weights * (ids == expert_index)).sum(-1, keepdim=True))
        return y


class ModulesOntoShared(PerExpert):
    """Accumulates onto a shared expert with the same shape as the routed experts."""

    def __init__(self):
        super().__init__()
        self.shared = MLP()

    def forward(self, x):
        matrix, y = self.get_routing_matrix(x), self.shared(x)
        for expert_index, expert in enumerate(self.experts):
            y += matrix[..., expert_index, None] * expert(x)
        return y


class ModulesPicked(PerExpert):
    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        outputs = torch.stack([expert(flat) for expert in self.experts], 1)
        selected = outputs.gather(1, ids[..., None].expand(-1, -1, H))
        return torch.bmm(weights[:, None], selected).view_as(x)


class ModulesRestacked(PerExpert):
    """Stacks its modules' weights in every call."""

    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        up, down = (torch.stack([getattr(expert, name).weight for expert in self.experts]) for name in ("up", "down"))
        hidden = torch.tanh(torch.einsum("th,tkih->tki", flat, up[ids]))
        return torch.einsum("tki,tkhi,tk->th", hidden, down[ids], weights).view_as(x)


class OneHot(Stacked):
    """Top-2 with two argmax calls, first choices first, renormalized after dropping."""

    capacity = 3

    def forward(self, x):
        flat = x.view(-1, H)
        gates = self.router(flat).softmax(-1)
        first = F.one_hot(gates.argmax(1), E)
        second = F.one_hot(gates.masked_fill(first.bool(), -math.inf).argmax(1), E)
        positions = [first.cumsum(0) - 1, second.cumsum(0) - 1 + first.sum(0, keepdim=True)]
        masks = [mask * (position < self.capacity) for mask, position in zip((first, second), positions, strict=True)]
        kept = [(gates * mask).sum(1) for mask in masks]
        total = (kept[0] + kept[1]).clamp(min=1e-6)
        combine = sum(
            torch.einsum(
                "te,tc->tec", (gate / total)[:, None] * mask, F.one_hot((position * mask).sum(1), self.capacity).float()
            )
            for gate, mask, position in zip(kept, masks, positions, strict=True)
        )
        rows = torch.einsum("tec,th->ech", combine.bool().to(x.dtype), flat)
        return torch.einsum("tec,ech->th", combine, self.apply_all_experts(rows)).view_as(x)


class OneHotPerSequence(Stacked):
    """Top-k by position within each sequence, with a capacity proportional to its length."""

    def forward(self, x):
        batch, length, _ = x.shape
        capacity = length * K // E + 1
        ids, weights = self.route(x)
        mask = F.one_hot(ids, E)
        positions = (mask.view(batch, -1, E).cumsum(1).view_as(mask) * mask).sum(-1) - 1
        slots = (positions[..., None] == torch.arange(capacity, device=x.device)).to(x.dtype)
        dispatch = torch.einsum("bske,bskc->bsec", mask.to(x.dtype), slots)
        combine = torch.einsum("bske,bskc->bsec", mask * weights[..., None], slots)
        rows = torch.einsum("bsec,bsh->ebch", dispatch, x).reshape(E, -1, H)
        return torch.einsum("bsec,ebch->bsh", combine, self.apply_all_experts(rows).view(E, batch, capacity, H))


class Slotted(Stacked):
    """A buffer of [E, C + 1] rows, whose last slot takes the overflow."""

    capacity = 20

    def combine(self, outputs, weights, kept):
        return outputs * (weights.flatten() * kept)[:, None]

    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        ids = ids.flatten()
        positions = F.one_hot(ids, E).cumsum(0).gather(1, ids[:, None])[:, 0] - 1
        kept, positions = positions < self.capacity, positions.clamp(max=self.capacity)
        rows = flat.new_zeros(E, self.capacity + 1, H)
        rows[ids, positions] = flat.repeat_interleave(K, 0)
        out = self.combine(self.apply_all_experts(rows)[ids, positions], weights, kept)
        return out.view(-1, K, H).sum(1).view_as(x)


class SlottedMasked(Slotted):
    """Masks the dropped outputs, and not their weights."""

    def combine(self, outputs, weights, kept):
        return torch.where(kept[:, None], outputs, 0) * weights.view(-1, 1)


class ChoiceByChoice(Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        return sum(
            self.apply_selected_experts(flat, ids[:, [j]])[:, 0] * weights[:, j, None] for j in range(K)
        ).view_as(x)


class ChoiceByChoiceModules(PerExpert):
    def forward(self, x):
        ids, weights = self.route(x)
        y = 0
        for choice in range(K):
            for expert_index, expert in enumerate(self.experts):
                y = y + torch.where(ids[..., choice, None] == expert_index, weights[..., choice, None] * expert(x), 0)
        return y


class ExpertChoice(Stacked):
    def forward(self, x):
        flat = x.view(-1, H)
        weights, token_ids = self.router(flat).softmax(-1).T.topk(3, dim=1)
        out = self.apply_all_experts(flat[token_ids]) * weights[..., None]
        return torch.zeros_like(flat).index_add_(0, token_ids.flatten(), out.view(-1, H)).view_as(x)


class ExpertChoicePerSequence(Stacked):
    def forward(self, x):
        weights, token_ids = self.router(x).softmax(-1).mT.topk(x.shape[1] // 2, dim=-1)
        one_hot = F.one_hot(token_ids, x.shape[1]).to(x.dtype)
        rows = torch.einsum("becs,bsh->ebch", one_hot, x)
        out = self.apply_all_experts(rows.reshape(E, -1, H)).view_as(rows)
        return torch.einsum("becs,bec,ebch->bsh", one_hot, weights, out)


FUSED = [
    Gather, GatherTop1, GatherUnweighted, GatherInterleaved, GatherSorted, DenseBatched, DenseEinsum, DenseScoreFirst,
    DenseFlatWeights, ModulesStacked, ModulesAccumulated, ModulesOntoShared, ModulesPicked, ModulesRestacked, OneHot,
    OneHotPerSequence, Slotted, SlottedMasked, ChoiceByChoice, ChoiceByChoiceModules, ExpertChoice,
    ExpertChoicePerSequence, DenseWide, DenseWideMasked, HashedByPosition,
]  # fmt: skip
