"""Subject prompts: images with cut-out subjects and placeholder prompts, from WebDataset shards."""
