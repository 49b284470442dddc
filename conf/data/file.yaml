# Your own JSONL, JSON, CSV, TSV, Parquet or .txt data, gzipped or not. Set `data.path` to a file, a glob, a
# folder or a list of those.
source: file
path: null
eval_path: null
