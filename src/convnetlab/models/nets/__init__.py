"""The nets that train from scratch, and the layers that they are made of."""
