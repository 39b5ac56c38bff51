"""Puts what the replays showed into words: the cause, and its samples. It runs nothing."""
