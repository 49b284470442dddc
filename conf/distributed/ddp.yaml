# A whole copy on every rank, and one all-reduce an update.
name: ddp
