"""Finds which dimensions of a batch move together, and cuts the batch along them."""
