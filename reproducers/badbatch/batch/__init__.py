"""Takes a batch apart, finds which of its dimensions move together, and cuts it along them."""
