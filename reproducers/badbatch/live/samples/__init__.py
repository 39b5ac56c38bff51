"""Tells which samples of a data set a batch was made from, and what a user knows them by."""
