"""Scoring a corpus, in one direction: read, pair, decode, align, score and write."""
