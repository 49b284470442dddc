# Your own JSONL, JSON, CSV, TSV or Parquet data, gzipped or not. Set `data.path` to a file, a glob, a folder
# or a list of those.
source: file
path: null
eval_path: null
