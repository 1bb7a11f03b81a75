"""Random loop layers for `fuzzer`, which depend on settings, modes and sizes that change between calls."""

import random
import sys
import types

import torch
import torch.nn.functional as F
from loop_comparison import EagerComparison, H, I
from torch import nn
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

GLOBAL_VALUE = None


class ClassConfig:
    value = None


class InheritedConfig(ClassConfig):
    pass


def read_global(layer):
    return GLOBAL_VALUE


def read_with_default(layer):
    return getattr(layer.config, "value", None)


def create_closure():
    value = None

    def read(layer):
        return value

    def write(layer, new_value):
        nonlocal value
        value = new_value

    return read, write


def read_default_argument(layer, values=[None]):  # noqa: B006
    return values[0]


# A (getter, setter) pair for each kind of storage of the layer's setting.
SETTING_ACCESSORS = {
    "attribute": (lambda layer: layer.value, lambda layer, value: setattr(layer, "value", value)),
    "property": (lambda layer: layer.exposed_value, lambda layer, value: setattr(layer, "value", value)),
    "submodule": (lambda layer: layer.router.value, lambda layer, value: setattr(layer.router, "value", value)),
    "dict": (lambda layer: layer.options.get("value"), lambda layer, value: layer.options.update(value=value)),
    "missing": (read_with_default, lambda layer, value: setattr(layer.config, "value", value)),
    "class": (lambda layer: InheritedConfig.value, lambda layer, value: setattr(ClassConfig, "value", value)),
    "global": (read_global, lambda layer, value: setattr(sys.modules[__name__], "GLOBAL_VALUE", value)),
    "closure": create_closure(),
    "default": (read_default_argument, lambda _, value: read_default_argument.__defaults__[0].__setitem__(0, value)),
}

# Predicates that enable a mutation. `value` is the integer setting, and `load` is one expert's token count.
CONDITIONS = {
    "always": lambda value, layer, token_count, load: True,
    "training": lambda value, layer, token_count, load: layer.training,
    "evaluation": lambda value, layer, token_count, load: not layer.training,
    "grad": lambda value, layer, token_count, load: torch.is_grad_enabled(),
    "long": lambda value, layer, token_count, load: token_count > value,
    "short": lambda value, layer, token_count, load: token_count < value,
    "exact": lambda value, layer, token_count, load: token_count == value,
    "multiple": lambda value, layer, token_count, load: token_count % value == 0,
    "high load": lambda value, layer, token_count, load: load >= value,
    "fraction": lambda value, layer, token_count, load: load * value > token_count * 8,
}
ADDITIONAL_CONDITIONS = {
    "small fraction": lambda value, layer, token_count, load: load / token_count < 1 / value,
    "large fraction": lambda value, layer, token_count, load: load * (value + 1) > token_count * value,
}
ROUTING_MUTATIONS = ("dense", "repeated_ids", "negated")
LOOP_MUTATIONS = ("scale", "skip", "truncate", "detach", "none")
ADDITIONAL_MUTATIONS = ("count", "clamped count", "skip unused", "mask after capacity")
SETTING_VALUES = (5, I, 17, 40)


class MutatedLoop(nn.Module):
    def __init__(self, idiom, read_setting, condition, mutation, num_experts):
        super().__init__()
        self.idiom, self.read_setting, self.condition, self.mutation = idiom, read_setting, condition, mutation
        self.router = nn.Linear(H, num_experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(H, I), nn.Tanh(), nn.Linear(I, H)) for _ in range(num_experts)
        )
        self.load = nn.Buffer(torch.zeros(num_experts, dtype=torch.long))
        self.value = self.router.value = None
        self.options, self.config = {}, types.SimpleNamespace()

    @property
    def exposed_value(self):
        return self.value

    def is_mutated(self, mutation, token_count, load=0):
        if self.mutation != mutation:
            return False
        value = self.read_setting(self)
        return value is not None and self.condition(value, self, token_count, load)

    def route_tokens(self, x):
        router_scores = self.router(x).softmax(-1)
        topk_weights, topk_ids = router_scores.topk(2)
        if self.is_mutated("repeated_ids", len(x)):
            topk_ids = topk_ids[:, :1].repeat(1, 2)
        if self.is_mutated("negated", len(x)):
            topk_weights = topk_weights - 0.3
        return router_scores, topk_ids, topk_weights

    @torch.compiler.disable  # for a declined layer, compiling each helper would dominate the run time
    def select_tokens(self, index, token_count, *indices):
        load = len(indices[0])
        if self.mutation == "count" or self.is_mutated("clamped count", token_count, load):
            self.load[index] += load if self.mutation == "count" else min(load, 3)
        if index == 1 and self.is_mutated("skip", token_count, load):
            return [tensor[:0] for tensor in indices]
        return [tensor[:3] for tensor in indices] if self.is_mutated("truncate", token_count, load) else indices

    @torch.compiler.disable
    def run_expert(self, index, rows, token_count):
        outputs = self.experts[index](rows)
        if self.is_mutated("detach", token_count, len(rows)):
            outputs = outputs.detach()
        return outputs * 1.5 if self.is_mutated("scale", token_count, len(rows)) else outputs


class MutatedWhereLoop(MutatedLoop):
    def forward(self, x, mask):
        _, topk_ids, topk_weights = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index in range(len(self.experts)):
            token, choice = self.select_tokens(index, len(x), *torch.where(topk_ids == index))
            if self.is_mutated("skip unused", len(x), len(token)) and len(token) == 0:
                continue
            outputs = self.run_expert(index, x[token], len(x)) * topk_weights[token, choice, None]
            if self.idiom == "index_add":
                y.index_add_(0, token, outputs)
            else:
                y[token] += outputs
        return y


class MutatedMatrixLoop(MutatedLoop):
    def forward(self, x, mask):
        router_scores, topk_ids, topk_weights = self.route_tokens(x)
        gates = torch.zeros_like(router_scores).scatter(1, topk_ids, topk_weights)
        if self.is_mutated("dense", len(x)):
            gates = router_scores
        y = torch.zeros_like(x)
        for index in range(len(self.experts)):
            mask = gates[:, index] > 0 if self.idiom == "positive" else gates[:, index] != 0
            (token,) = self.select_tokens(index, len(x), mask.nonzero()[:, 0])
            y[token] += self.run_expert(index, x[token], len(x)) * gates[token, index, None]
        return y


class MutatedActiveLoop(MutatedLoop):
    def forward(self, x, mask):
        _, topk_ids, topk_weights = self.route_tokens(x)
        masks, y = F.one_hot(topk_ids, len(self.experts)).permute(2, 0, 1), torch.zeros_like(x)
        for index in topk_ids.unique().tolist():
            token, choice = self.select_tokens(index, len(x), *masks[index].nonzero(as_tuple=True))
            y = y.index_add(0, token, self.run_expert(index, x[token], len(x)) * topk_weights[token, choice, None])
        return y


class MutatedCappedLoop(MutatedLoop):
    """Applies a padding mask and a capacity, with priority in token-major or choice-major order."""

    capacity = 6

    def forward(self, x, mask):
        _, topk_ids, topk_weights = self.route_tokens(x)
        y = torch.zeros_like(x)
        for index in range(len(self.experts)):
            is_assigned = topk_ids == index
            if not self.is_mutated("mask after capacity", len(x)):
                is_assigned = is_assigned & mask[:, None]
            token, choice = torch.where(is_assigned.T)[::-1] if self.idiom == "by choice" else torch.where(is_assigned)
            token, choice = token[: self.capacity], choice[: self.capacity]
            token, choice = self.select_tokens(index, len(x), token[mask[token]], choice[mask[token]])
            outputs = self.run_expert(index, x[token], len(x)) * topk_weights[token, choice, None]
            y.index_add_(0, token, outputs)
        return y


class LayerStack(nn.ModuleList):
    def forward(self, x, mask):
        for layer in self:
            x = layer(x, mask)
        return x


IDIOMS = {
    "index_add": MutatedWhereLoop,
    "index_put": MutatedWhereLoop,
    "positive": MutatedMatrixLoop,
    "nonzero": MutatedMatrixLoop,
    "active": MutatedActiveLoop,
}
ADDITIONAL_IDIOMS = {"by token": MutatedCappedLoop, "by choice": MutatedCappedLoop}

# Dynamo would compile each fragment of a declined loop, which would dominate the run time.
for layer_class in (MutatedWhereLoop, MutatedMatrixLoop, MutatedActiveLoop, MutatedCappedLoop):
    set_code_exec_strategy(layer_class.forward.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def create_conjunction(first_condition, second_condition):
    return lambda *arguments: first_condition(*arguments) and second_condition(*arguments)


def check_mutated_loop(seed):
    """Assert that the model for `seed` matches eager in three calls. Return its description and fused layer names."""
    torch.manual_seed(seed)
    torch.compiler.reset()
    rng, variation_rng = random.Random(seed), random.Random(f"variation {seed}")

    def vary_choice(choice, alternatives):
        return variation_rng.choice(list(alternatives)) if variation_rng.random() < 0.25 else choice

    idiom, storage, condition = (rng.choice(list(table)) for table in (IDIOMS, SETTING_ACCESSORS, CONDITIONS))
    mutations = [
        name for name in (*ROUTING_MUTATIONS, *LOOP_MUTATIONS) if name != "dense" or IDIOMS[idiom] is MutatedMatrixLoop
    ]
    mutation, value = vary_choice(rng.choice(mutations), ADDITIONAL_MUTATIONS), rng.choice(SETTING_VALUES)
    idiom = vary_choice(idiom, ADDITIONAL_IDIOMS)
    idiom = {"mask after capacity": "by token", "skip unused": "index_put"}.get(mutation, idiom)
    conditions = CONDITIONS | ADDITIONAL_CONDITIONS
    first_condition, second_condition = vary_choice(condition, ADDITIONAL_CONDITIONS), vary_choice("always", conditions)
    read_setting, write_setting = SETTING_ACCESSORS[storage]
    arguments = (
        idiom,
        read_setting,
        create_conjunction(conditions[first_condition], conditions[second_condition]),
        mutation,
    )
    num_experts = variation_rng.choice([3, 4])
    layers = [(IDIOMS | ADDITIONAL_IDIOMS)[idiom](*arguments, num_experts) for _ in range(rng.choice([1, 1, 2]))]
    comparison = EagerComparison(LayerStack(layers).train(rng.random() < 0.5), tolerance=1e-3)
    update_call_index = rng.choice([0, 1])
    description = f"{idiom}, {mutation} if {first_condition} and {second_condition} ({storage} = {value})"
    try:
        for call_index, token_count in enumerate([9, 9, rng.choice([value, 2 * value, value - 1])]):
            if call_index == update_call_index:
                comparison.update_models(lambda model: write_setting(model[-1], value))
            elif call_index and rng.random() < 0.5:
                comparison.update_models(lambda model: model.train(not model.training))
            x = torch.randn(token_count, H, generator=torch.Generator().manual_seed(seed + call_index))
            comparison.assert_same(x, torch.arange(token_count) % 5 != 1)
    except AssertionError as error:
        raise AssertionError(f"{description}: {error}") from error
    finally:
        write_setting(layers[-1], None)
    assert comparison.fused or comparison.declined, "the layer was neither fused nor declined"
    return description, comparison.fused
