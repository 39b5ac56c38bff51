"""Keeps the folder of results, so that none is lost or taken for another run's."""
