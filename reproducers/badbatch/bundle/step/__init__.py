"""A step: everything needed to run the failing code again, on a CPU or on a GPU."""
