"""The models that are drawn. Each library's module lists its `ARCHITECTURES`."""
