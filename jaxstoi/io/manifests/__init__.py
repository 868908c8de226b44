"""Listing the recordings in directories, manifests, Kaldi data and shards."""
