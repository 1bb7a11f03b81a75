"""The stored format of a description."""

import json

from moe_compile.description import Activation, ExpertsSpec, ExpertWeight, Projection, Ref, Step, decode_spec


def test_json_has_fixed_tags_and_field_order():
    activation = Activation(1, (Step("relu.default", (Ref(0),)),))
    up, down = Projection(ExpertWeight(0, (3, 2), (2, 1), 5, 11)), Projection(ExpertWeight(1, (2, 3), (3, 1)))
    experts = ExpertsSpec(4, (up,), activation, down, score_hidden=True)
    assert json.loads(experts.encode())[1] == {
        "Experts": [
            4,
            [{"Projection": [{"Window": [0, [3, 2], [2, 1], 5, 11]}, None]}],
            {"Activation": [1, [{"Step": ["relu.default", [{"Ref": [0]}], []]}]]},
            {"Projection": [{"Window": [1, [2, 3], [3, 1], 0, None]}, None]},
            False,
            True,
            False,
        ]
    }
    assert decode_spec(experts.encode()) == experts
