"""From the calls on a tape to fused loops and scalar steps. `plan.py` has the order."""
