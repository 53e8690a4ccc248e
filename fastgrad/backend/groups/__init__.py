"""Entries gathered into groups: the one thing that a reduction needs to know of a layout."""
