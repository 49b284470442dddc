# Your own game or dialogue. Set env.path to a file whose class Environment has reset and step.
name: text
