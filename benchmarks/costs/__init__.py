"""Starting up, and ten times the work

Ten times the work may cost 12.5 times the time and the memory.
"""

PARTS = ["startup", "scaling"]
