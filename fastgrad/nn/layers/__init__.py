"""The layers as modules. Each holds its settings and parameters, and calls its function."""
