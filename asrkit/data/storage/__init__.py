"""Where a corpus's bytes lie: on disk or at a URL, in tar and Parquet shards, and their cache."""
