"""Benchmarks of gradtape against its peers. Run them from the root of the repository.

`python -m benchmarks` is the main suite: `workloads` on `engines`, run by `suite` and printed by
`report`. Any other suite is one module beside it, built on `measure` (time, memory, agreement),
`processes` (isolation and time limits) and `tables` (Markdown, and the machine's description).
"""
