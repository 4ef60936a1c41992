"""Speed measurements, and the models that they use."""
