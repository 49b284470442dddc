"""The engine that generates in the training process."""
