"""The encoder of the speech recogniser Whisper (Radford et al. 2023), and a measure on it."""
