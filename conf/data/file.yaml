# JSONL, JSON, CSV, TSV or Parquet, gzipped or not: a file, a glob, a folder, or a list of those.
source: file
path: null
eval_path: null
