"""The generated CPU kernels: loops in Numba, register tiles as LLVM vectors. See docs/cpu-kernels.md."""
