"""Layer 4: the Dynamo backend, from a traced graph to something that runs."""
