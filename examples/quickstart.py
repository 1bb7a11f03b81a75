"""Compiles an ordinary MoE layer with one line, checks it against eager, and times both."""

import torch
from loop_layer import LoopMoE, measure_milliseconds

import moe_compile


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = LoopMoE(hidden=512, intermediate=256, num_experts=32, top_k=4).to(device).eval()
    inputs = list(torch.randn(20, 1, 16, 512, device=device))
    print(moe_compile.explain(model, (inputs[0],)), end="\n\n")

    compiled = torch.compile(model, backend="moe")
    torch.testing.assert_close(compiled(inputs[0]), model(inputs[0]))
    times = measure_milliseconds({"eager": model, "compiled": compiled}, inputs)
    print(f"The results agree. Eager takes {times['eager']:.2f} ms, and compiled {times['compiled']:.2f} ms.")


if __name__ == "__main__":
    main()
