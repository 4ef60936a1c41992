"""A model's graph, the tools that read and rewrite it, and the passes."""
