"""Where rows come from: shards, Parquet, tables and folders. No source decodes a sample."""
