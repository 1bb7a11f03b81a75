"""Rounding of sizes in host code."""


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
