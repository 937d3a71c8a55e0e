"""A running average of a model's weights, which changes places with them whenever the model is evaluated or saved."""
