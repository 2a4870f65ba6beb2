"""One builder for each family of networks, and the table of the timm architectures that they cover."""
