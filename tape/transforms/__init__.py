"""Functions that take a function and give another: `grad`, `jacobian`, `vmap` and their kin."""
