"""MoE layers that loop in Python, one for each common idiom. Each takes x [batch, sequence, H]."""

import math

import torch
import torch.nn.functional as F
from graph_models import MLP, E, H, I, K, PerExpert, Routed, Stacked, create_weight
from torch import nn


class WhereLoop(PerExpert):
    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        y = torch.zeros_like(x_flat)
        for expert_index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == expert_index)
            y[token] += topk_weights[token, choice, None] * expert(x_flat[token])
        return y.view_as(x)


class OneHotMasks(PerExpert):
    """Stores the router logits in an attribute."""

    def forward(self, x):
        batch_size, seq_len, hidden_size = x.shape
        x = x.view(-1, hidden_size)
        logits = self.router(x)
        topk_weights, topk_ids = F.softmax(logits, dim=1, dtype=torch.float).topk(self.top_k)
        topk_weights /= topk_weights.sum(dim=-1, keepdim=True)
        topk_weights = topk_weights.to(x.dtype)
        y = torch.zeros((batch_size * seq_len, hidden_size), dtype=x.dtype, device=x.device)
        masks = F.one_hot(topk_ids, num_classes=E).permute(2, 1, 0)
        for expert_index in range(E):
            choice, token = torch.where(masks[expert_index])
            rows = x[None, token].reshape(-1, hidden_size)
            y.index_add_(0, token, (self.experts[expert_index](rows) * topk_weights[token, choice, None]).to(x.dtype))
        self.logits = logits.detach()
        return y.reshape(batch_size, seq_len, hidden_size)


class PerChoiceLoop(PerExpert):
    """Loops over k and over E, on [batch, sequence] tokens."""

    def forward(self, x):
        topk_ids, topk_weights = self.route(x)
        y = torch.zeros_like(x)
        for choice in range(self.top_k):
            for expert_index, expert in enumerate(self.experts):
                mask = topk_ids[..., choice] == expert_index
                y[mask] += expert(x[mask]) * topk_weights[..., choice][mask].unsqueeze(-1)
        return y


class SkipWithMatrix(PerExpert):
    """Reads the routing weights from a [T, E] matrix, and writes through a view of its output."""

    def forward(self, x):
        logits = self.router(x)
        topk_logits, topk_ids = logits.topk(self.top_k, dim=-1)
        gates = torch.full_like(logits, -math.inf).scatter(-1, topk_ids, topk_logits).softmax(-1).view(-1, E)
        y, x_flat = torch.zeros_like(x), x.view(-1, H)
        for expert_index, expert in enumerate(self.experts):
            mask = (topk_ids == expert_index).any(dim=-1)
            if mask.any():
                y[mask] += expert(x_flat[mask.view(-1)]) * gates[mask.view(-1), expert_index].unsqueeze(1)
        return y


class SkipByCounts(PerExpert):
    def __init__(self):
        super().__init__()
        self.shared = MLP()

    def forward(self, x):
        input_shape = x.size()
        x = x.view(-1, H)
        topk_ids, topk_weights = self.route(x)
        y = torch.zeros_like(x)
        loads = torch.bincount(topk_ids.flatten(), minlength=E).tolist()
        for expert_index in range(len(self.experts)):
            if loads[expert_index] == 0:
                continue
            token, choice = torch.where(topk_ids == expert_index)
            y[token] += self.experts[expert_index](x[token]) * topk_weights[token, choice, None]
        return (y + self.shared(x)).view(input_shape)


class SkipWithElse(PerExpert):
    """Gives unused experts a zero gradient instead of None."""

    def forward(self, x):
        x_flat = x.reshape(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        y = torch.zeros_like(x_flat)
        for expert_index, expert in enumerate(self.experts):
            mask = topk_ids == expert_index
            if mask.any():
                token = mask.any(dim=-1).nonzero().flatten()
                y.index_add_(0, token, expert(x_flat[token]) * topk_weights[mask].view(-1, 1))
            elif self.training:
                y[0, 0] += 0 * sum(parameter.sum() for parameter in expert.parameters())
        return y.view(x.shape)


class SkipOnMatrixAlone(PerExpert):
    def forward(self, x):
        x_flat = x.view(-1, H)
        gates = self.get_routing_matrix(x_flat)
        y = x_flat.clone()
        for expert_index, expert in enumerate(self.experts):
            token = torch.nonzero(gates[:, expert_index] > 0).squeeze(1)
            if len(token):
                y = y.index_add(0, token, gates[token, expert_index].unsqueeze(1) * expert(x_flat[token]))
        return y.view_as(x)


class ActiveExpertsStacked(Stacked):
    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        return self.run_experts(x_flat, topk_weights=topk_weights, topk_ids=topk_ids).view_as(x)

    def run_experts(self, x, *, topk_ids, topk_weights):
        y = torch.zeros_like(x)
        for expert_index in topk_ids.unique():
            token, choice = (topk_ids == expert_index).nonzero(as_tuple=True)
            hidden = self.act(F.linear(x[token], self.w1[expert_index]), F.linear(x[token], self.w3[expert_index]))
            y.index_add_(0, token, F.linear(hidden * topk_weights[token, choice, None], self.w2[expert_index]))
        return y


class ActiveExpertsTop1(PerExpert):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(H, I), nn.GELU(), nn.Linear(I, H), nn.Dropout(0.0)))

    def forward(self, x):
        topk_weights, topk_ids = self.router(x).softmax(-1).max(-1)
        y = torch.empty_like(x)
        for expert_index in topk_ids.unique().tolist():
            y[topk_ids == expert_index] = self.experts[expert_index](x[topk_ids == expert_index])
        return x + y * topk_weights.unsqueeze(-1)


class PerTokenLoop(PerExpert):
    def forward(self, x):
        topk_ids, topk_weights = self.route(x)
        y = torch.zeros_like(x)
        for sequence in range(x.size(0)):
            for token in range(x.size(1)):
                for choice in range(self.top_k):
                    expert = self.experts[topk_ids[sequence, token, choice].item()]
                    y[sequence, token] += topk_weights[sequence, token, choice] * expert(x[sequence, token])
        return y


class RepeatInterleaveLoop(PerExpert):
    def forward(self, x):
        input_shape = x.shape
        topk_ids, topk_weights = self.route(x.view(-1, H))
        flat_ids = topk_ids.view(-1)
        x = x.view(-1, H).repeat_interleave(self.top_k, dim=0)
        y = torch.empty_like(x)
        for expert_index, expert in enumerate(self.experts):
            y[flat_ids == expert_index] = expert(x[flat_ids == expert_index])
        return (y.view(*topk_weights.shape, -1) * topk_weights.unsqueeze(-1)).sum(dim=1).view(*input_shape)


class RepeatScaled(PerExpert):
    """Assigns into [T, k, H], and scales the result inside the loop."""

    scale = 2.5

    def forward(self, x):
        x_flat = x.flatten(0, 1)
        topk_ids, topk_weights = self.route(x_flat)
        repeated_x = x_flat[:, None].expand(-1, self.top_k, -1)
        outputs = x_flat.new_zeros(repeated_x.shape)
        for expert_index, expert in enumerate(self.experts):
            mask = topk_ids == expert_index
            outputs[mask] = expert(repeated_x[mask]) * self.scale
        return torch.einsum("tkh,tk->th", outputs, topk_weights).unflatten(0, x.shape[:2])


class RepeatOrSort(PerExpert):
    """Trains with repeated rows, and evaluates in a method that sorts them."""

    def forward(self, x):
        input_shape = x.shape
        x = x.view(-1, H)
        topk_ids, topk_weights = self.route(x)
        if self.training:
            x = x.repeat(1, self.top_k).view(-1, H)
            y = torch.zeros_like(x)
            for expert_index, expert in enumerate(self.experts):
                rows = (topk_ids.flatten() == expert_index).nonzero()[:, 0]
                y[rows] = expert(x[rows]).to(y.dtype)
            y = (y.view(*topk_weights.shape, -1) * topk_weights[..., None]).sum(1)
        else:
            y = self.run_inference(x, topk_ids.view(-1), topk_weights.view(-1, 1))
        return y.view(*input_shape)

    @torch.no_grad()
    def run_inference(self, x, topk_ids, topk_weights):
        y = torch.zeros_like(x)
        order = topk_ids.argsort()
        ends = topk_ids.bincount().cpu().numpy().cumsum(0)
        tokens = order // self.top_k
        for expert_index, end in enumerate(ends):
            start = 0 if expert_index == 0 else ends[expert_index - 1]
            if start == end:
                continue
            out = self.experts[expert_index](x[tokens[start:end]])
            out.mul_(topk_weights[order[start:end]])
            y.scatter_add_(0, tokens[start:end].view(-1, 1).repeat(1, x.shape[-1]), out)
        return y


class SortAndConcatenate(PerExpert):
    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        loads = (
            topk_ids.new_zeros((topk_ids.shape[0], len(self.experts))).scatter_(1, topk_ids, 1).sum(dim=0).cpu().numpy()
        )
        order = topk_ids.view(-1).argsort()
        rows, outputs, start = x_flat[order // topk_ids.shape[1]], [], 0
        for expert_index, load in enumerate(loads):
            if load == 0:
                continue
            outputs.append(self.experts[expert_index](rows[start : start + load]))
            start += load
        sorted_outputs = torch.cat(outputs, dim=0) if len(outputs) else rows.new_empty(0)
        unsorted = torch.empty_like(sorted_outputs)
        unsorted[order] = sorted_outputs
        y = (
            unsorted.view(*topk_ids.shape, -1)
            .type(topk_weights.dtype)
            .mul_(topk_weights.unsqueeze(-1))
            .sum(1)
            .type(x.dtype)
        )
        return y.view_as(x)


class SortAndSplit(Routed):
    """Slices each expert's weights from flat [E * I, H] parameters."""

    def __init__(self):
        super().__init__()
        self.w_in, self.w_out = create_weight(E * I, H, fan_in=H), create_weight(E * I, H, fan_in=I)

    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        sorted_ids, order = topk_ids.flatten().sort()
        tokens = order.div(K, rounding_mode="floor")
        groups = x_flat[tokens].split(torch.bincount(sorted_ids, minlength=E).tolist())
        outputs = [
            (rows @ self.w_in[expert_index * I : (expert_index + 1) * I].T).relu()
            @ self.w_out[expert_index * I : (expert_index + 1) * I]
            for expert_index, rows in enumerate(groups)
        ]
        weighted = torch.cat(outputs) * topk_weights.flatten()[order].unsqueeze(1)
        return torch.zeros_like(x_flat).index_add(0, tokens, weighted).view_as(x)


class SortingRouter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(H, E, bias=False)

    def forward(self, x):
        topk_logits, topk_ids = self.linear(x).topk(K, dim=1)
        loads = x.new_zeros(len(x), E).scatter(1, topk_ids, 1).long().sum(0).tolist()
        order = topk_ids.flatten().argsort()
        return order // K, topk_logits.softmax(1).flatten()[order], loads


class ParallelLinear(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.weight = create_weight(E, out_features, in_features, fan_in=in_features)

    def forward(self, rows, loads):
        return torch.cat(
            [F.linear(chunk, self.weight[expert_index]) for expert_index, chunk in enumerate(rows.split(loads))]
        )


class SortInRouter(nn.Module):
    """One loop for the up projections, and another for the down projections."""

    def __init__(self):
        super().__init__()
        self.router, self.up, self.down = SortingRouter(), ParallelLinear(H, 2 * I), ParallelLinear(I, H)

    def forward(self, x):
        x_flat = x.reshape(-1, H)
        tokens, topk_weights, loads = self.router(x_flat)
        gate, up = self.up(x_flat[tokens], loads).chunk(2, dim=-1)
        outputs = self.down(F.silu(gate) * up, loads) * topk_weights[:, None]
        return torch.zeros_like(x_flat).index_add(0, tokens, outputs).view_as(x)


class FixedCapacityLoop(PerExpert):
    capacity = 20

    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        y = torch.zeros_like(x_flat)
        for expert_index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == expert_index)
            token, choice = token[: self.capacity], choice[: self.capacity]
            y.index_add_(0, token, expert(x_flat[token]) * topk_weights[token, choice, None])
        return y.view_as(x)


class ProportionalCapacityLoop(PerExpert):
    """The capacity is proportional to T, and first choices have priority."""

    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_ids, topk_weights = self.route(x_flat)
        capacity = len(x_flat) * self.top_k // E + 1
        masks, y = F.one_hot(topk_ids, E).permute(2, 1, 0), torch.zeros_like(x_flat)
        for expert_index, expert in enumerate(self.experts):
            choice, token = masks[expert_index].nonzero(as_tuple=True)
            if token.numel() > capacity:
                choice, token = choice[:capacity], token[:capacity]
            y.index_add_(0, token, expert(x_flat[token]) * topk_weights[token, choice, None])
        return y.view_as(x)


class CapacityBeforeLoop(PerExpert):
    """Computes a per-sequence capacity mask before the loop."""

    def forward(self, x):
        topk_ids, topk_weights = self.route(x)
        one_hot_ids = F.one_hot(topk_ids, E)
        keep_mask = (one_hot_ids.flatten(1, 2).cumsum(1).view_as(one_hot_ids) * one_hot_ids).sum(-1) <= 3
        y = torch.zeros_like(x)
        for expert_index, expert in enumerate(self.experts):
            sequence, token, choice = torch.where((topk_ids == expert_index) & keep_mask)
            y[sequence, token] += expert(x[sequence, token]) * topk_weights[sequence, token, choice, None]
        return y


class ExpertChoiceLoop(PerExpert):
    def forward(self, x):
        x_flat = x.view(-1, H)
        topk_weights, tokens = self.router(x_flat).softmax(-1).T.topk(len(x_flat) // 3 + 1, dim=1)
        y = torch.zeros_like(x_flat)
        for expert_index, expert_tokens in enumerate(tokens.tolist()):
            y[expert_tokens] += self.experts[expert_index](x_flat[expert_tokens]) * topk_weights[expert_index, :, None]
        return y.view_as(x)


LIFTABLE_LAYERS = [
    WhereLoop, OneHotMasks, PerChoiceLoop, SkipWithMatrix, SkipByCounts, SkipWithElse,
    SkipOnMatrixAlone, ActiveExpertsStacked, ActiveExpertsTop1, PerTokenLoop, RepeatInterleaveLoop, RepeatScaled,
    RepeatOrSort, SortAndConcatenate, SortAndSplit, SortInRouter, FixedCapacityLoop, ProportionalCapacityLoop,
    CapacityBeforeLoop, ExpertChoiceLoop,
]  # fmt: skip
