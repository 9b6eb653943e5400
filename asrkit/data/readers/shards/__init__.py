"""Shards that hold their own transcripts: Parquet files, and tar archives."""
