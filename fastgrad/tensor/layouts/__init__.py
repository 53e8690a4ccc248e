"""Operations on the sparse layouts, where a tensor is a shared pattern and a list of values."""
