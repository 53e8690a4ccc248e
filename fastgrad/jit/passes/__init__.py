"""From the calls on a tape to loops, in this order: lower, simplify, fuse, flatten."""
