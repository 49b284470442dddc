# Muon for the matrices inside the transformer blocks, and AdamW for the embeddings, the head and the vectors.
# Unless you set `optimizer.lr`, it becomes ten times the recipe's default.
name: muon
