"""The forward pass on unpadded tokens, and the layout that describes them."""
