"""Puts what the replays showed into words: the cause, and the likely fix. Runs nothing."""
