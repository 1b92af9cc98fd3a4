"""The layer, the embedding and the cores that stand in a converted model."""
