"""Corpora that keep many samples in each file: tar shards and Parquet."""
