"""Layer 5: work on a whole `nn.Module`."""
