"""Loading, checking, sharding and saving models."""
