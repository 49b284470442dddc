# A sequence classifier's score. Set `reward.name_or_path`, and `reward.label` if the model has several
# classes.
weights:
  model: 1.0
