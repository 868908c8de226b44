"""HASPI and HASQI, and the model of the impaired ear that they share."""
