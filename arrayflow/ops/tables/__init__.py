"""The operations that write tables: Parquet files, or samples."""
