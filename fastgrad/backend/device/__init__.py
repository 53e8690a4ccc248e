"""Where arrays live: the choice of backend, arrays coming in, and what CuPy does differently."""
