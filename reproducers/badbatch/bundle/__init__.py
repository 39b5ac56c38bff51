"""Reads and writes bundles: the files that hold a model and the batch that it fails on."""
