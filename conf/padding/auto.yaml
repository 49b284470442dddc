# Choose the fastest of the other `padding=` options that gives correct outputs for the model in a test at
# start-up.
name: auto
