"""The recipe of `predict_stoi`'s weights, and their test."""
