# The cities task's own reward. Elsewhere there is none beside an environment's, and a recipe that needs one asks.
weights:
  f1: ${default:null,{cities:1.0}}
