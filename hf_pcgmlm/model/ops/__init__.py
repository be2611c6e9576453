"""The operations of a layer: attention, linear layers, dropout and the loss."""
