"""The algorithms. ``training`` holds the only ``train()``; each family holds its target and its losses, in torch."""
