"""Recognises secrets and masks them, so that no result holds one."""
