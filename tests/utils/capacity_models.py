"""A model and inputs for the tests of capacities and masks, with results from `capacity_reference`."""

import copy

import capacity_reference
import torch
from graph_models import E, Gather, H
from torch import nn
from torch.testing import assert_close

CAPPED = {"capacity_factor": 0.75}


class ResidualModel(nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.moe = Gather() if layer is None else layer

    def forward(self, x, attention_mask=None):
        return x + self.moe(x)

    def compute_reference(self, x, attention_mask=None, **options):
        rows, padding = x.flatten(0, 1), None if attention_mask is None else attention_mask.flatten() == 0
        router_scores = self.moe.router(rows)
        topk_ids, topk_weights, _ = capacity_reference.assign_slots(
            *self.moe.route(rows), E, x.shape[1], router_scores=router_scores, padding=padding, **options
        )
        return x + self.moe.combine(
            self.moe.apply_selected_experts(rows, topk_ids.clamp(max=E - 1)), topk_weights
        ).view_as(x)


def make_skewed_input(batch=3, length=10):
    return torch.randn(batch, length, H) + 1


def make_padded_mask(batch=3, length=10):
    """Return an attention mask with left padding."""
    return (torch.arange(length) >= torch.arange(batch)[:, None] * (length // batch)).long()


def assert_near(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def copy_with_reference_routing(model, masks, **options):
    """Copy a transformers model, with routing from `capacity_reference`. `masks` is keyed by module path prefix."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            mask = next(mask for prefix, mask in masks.items() if name.startswith(prefix))

            def apply_capacity(_, args, mask=mask):
                topk_ids, topk_weights, _ = capacity_reference.assign_slots(
                    *args[1:], E, mask.shape[1], padding=mask.flatten() == 0, **options
                )
                return args[0], topk_ids.clamp(max=E - 1), topk_weights

            module.register_forward_pre_hook(apply_capacity)
    return model
