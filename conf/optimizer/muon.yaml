# Muon for the matrices inside the transformer blocks, and AdamW for the embeddings, the head and the vectors.
name: muon
