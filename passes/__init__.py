"""Layer 3: graph rewrites, one in each file. quantpass/compiler/pipeline.py puts them in order."""
