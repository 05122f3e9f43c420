"""`make zoo`: many architectures under the default recipe, beside plain torch.compile."""
