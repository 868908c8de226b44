"""STOI, ESTOI, NI-STOI and predicted STOI, which share one front end."""
