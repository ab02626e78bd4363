"""The back end that makes machine code, through llvmlite.

`lowering` rewrites a graph in a small set of ops, `schedule` fuses those into loops, `memory`
places the arrays, `loops` and `contraction` write the code, and `runner` runs it.
"""
