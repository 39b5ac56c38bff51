"""Goes through the data once, with no training, and lists each sample that breaks a rule."""
