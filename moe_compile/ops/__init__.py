"""The custom operators, and the tensor code that rewritten graphs and lifted methods call."""
