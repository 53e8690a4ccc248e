"""`fg.jit`: record what a function does to arrays, plan that, and replay it."""
