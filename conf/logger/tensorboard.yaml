# Also write TensorBoard event files to the run's folder. It needs `padless[tensorboard]`.
name: tensorboard
