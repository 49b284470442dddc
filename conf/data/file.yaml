# JSONL, JSON, CSV, TSV or Parquet, gzipped or not, or a folder saved by `datasets`.
source: file
path: null
eval_path: null
