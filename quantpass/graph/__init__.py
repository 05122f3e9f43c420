"""Layer 3: the graph that the passes work on, and the edits that several passes share."""
