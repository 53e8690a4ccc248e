"""The public sparse classes, and their constructors."""
