"""Training on several processes: their devices, their collectives, and replicating or sharding a model."""
