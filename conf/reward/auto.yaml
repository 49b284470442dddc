# The built-in task's own reward. On other data there is none, and a recipe that needs one asks.
weights:
  f1: ${default:null,{cities:1.0}}
